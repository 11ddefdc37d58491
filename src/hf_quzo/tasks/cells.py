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

MAX_DEPTH = 64

# What a spreadsheet shows for a formula that failed, in English and in some other languages.
_ERRORS = "REF|VALUE|NAME|NUM|NULL|SPILL|CALC|ERROR|BEZUG|WERT|ZAHL|VALEUR|NOM|NOMBRE|VALORE?|NOME|RIF|WAARDE|NAAM"
_ERROR_CELL = re.compile(rf"#(N/A|N/D|N/B|NV|\u041d/\u0414|GETTING_DATA|¡?DIV/0!|[¡¿]?({_ERRORS})[!?])")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_SIGN_FIRST = re.compile(r"^([-+])([$€£])")
_NUMBER = re.compile(r"[$€£]?\s*([-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*[%$€£]?")
# A mark between thousands: one that comes twice, before another mark, or that is no decimal mark at all.
_GROUPED = re.compile(r"\d([.,])\d{3}\1\d{3}|\d([.,])\d{3}[.,]\d|\d([ '\u202f])\d{3}")
_ITEM = r"""'[^']*'|"[^"]*"|[\d.-]++"""
_ARRAY = re.compile(rf"\[\s*+(?:(?:{_ITEM})\s++)++(?:{_ITEM})\s*\]")  # as numpy prints one, without commas
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+")


def as_text(value: Any) -> str:
    """The text of a cell: empty for a missing value, and the items in a row for a list."""
    if isinstance(value, str):
        if not value.isascii():
            # A tokenizer rejects the half of a surrogate pair that a cut-off emoji leaves in JSON.
            value = unicodedata.normalize("NFC", _INVISIBLE.sub("", value)).encode(errors="replace").decode()
        text = value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()
        return "" if _ERROR_CELL.fullmatch(text) else text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return " ".join(filter(None, map(as_text, value)))
    return str(value)


def as_written(value: Any) -> str:
    """Like `as_text`, but a text keeps its spaces and its characters, as code and a chat's turns must."""
    if not isinstance(value, str):
        return as_text(value)
    return value.replace("\r\n", "\n").encode(errors="replace").decode()


def as_nested(value: Any) -> Any:
    """The list or mapping that a flat file holds as text, or else the value itself."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        text = f"[{', '.join(re.findall(_ITEM, value))}]" if _ARRAY.fullmatch(value) else value
        for parse in (json.loads, ast.literal_eval):
            try:
                nested = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            return value if is_too_deep(nested) else nested
    return value


def is_too_deep(value: Any) -> bool:
    """Whether lists and mappings are nested past `MAX_DEPTH`, which would exhaust the stack of what walks them."""
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items]
        if not level:
            return False
    return True


def as_number(value: Any) -> float | None:
    """The number that a cell holds, with a decimal point or comma, and perhaps a currency or a percent sign."""
    text = "" if isinstance(value, bool) else _SIGN_FIRST.sub(r"\2\1", as_text(value).replace("−", "-"))
    if grouped := _GROUPED.search(text):
        text = text.replace(grouped[1] or grouped[2] or grouped[3], "")
    found = _NUMBER.fullmatch(text)
    return float(found[1].replace(",", ".")) if found else None


def split_labels(cell: Any) -> list[Any]:
    items = as_nested(cell)
    items = items if isinstance(items, list) else re.split("[,;|\n]", as_text(cell))
    return [item if isinstance(item, int) else as_text(item) for item in items if as_text(item)]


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
