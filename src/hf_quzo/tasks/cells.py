"""Cells as people type them: their text, and when two spellings mean the same."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

Row = Mapping[str, Any]

_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+")


def as_text(value: Any) -> str:
    """The text of a cell: empty for a missing value, and the items in a row for a list."""
    if isinstance(value, str):
        if not value.isascii():
            # A tokenizer rejects the half of a surrogate pair that a cut-off emoji leaves in JSON.
            value = unicodedata.normalize("NFC", _INVISIBLE.sub("", value)).encode(errors="replace").decode()
        return value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return " ".join(filter(None, map(as_text, value)))
    return str(value)


def as_nested(value: Any) -> Any:
    """The list or mapping that a flat file holds as text, or else the value itself."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def label_key(value: Any) -> str:
    """What is left of a label without its case and width, stray spaces, a full stop and a spreadsheet's ".0"."""
    text = " ".join(unicodedata.normalize("NFKC", as_text(value)).casefold().split())
    text = text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text
    whole = _WHOLE_FLOAT.fullmatch(text)
    return whole[1] if whole else text


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """What is left of a column's name without its case and word separators."""
    return re.sub(r"[\s_-]+", "", as_text(name).casefold()) or name


def lookup(row: Row, name: str) -> Any:
    """The row's cell in a column, however its header is spelled. A dot reaches into a nested cell."""
    if name in row:
        return row[name]
    key = column_key(name)
    for column, value in row.items():
        if column_key(column) == key:
            return value
    outer, dot, inner = name.rpartition(".")
    parent = as_nested(lookup(row, outer)) if dot else None
    return lookup(parent, inner) if isinstance(parent, Mapping) else None


def listed(names: Any, limit: int = 12) -> str:
    """Names for a message: quoted, on one line and few enough to read."""
    names = list(names)
    shown = ", ".join(repr(str(name)[:40]) for name in names[:limit])
    return shown + (f" and {len(names) - limit} more" if len(names) > limit else "")
