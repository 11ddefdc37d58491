"""The pool of public texts that a provider publishes with its generator, for users who send none of their own."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_quzo.blackbox.protocol import Limits, PublicText
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.storage import write_json
from hf_quzo.tasks import Table, TaskOptions, columns, read_splits
from hf_quzo.tasks.cells import as_text, lookup
from hf_quzo.tasks.files import Source
from hf_quzo.tasks.multiple_choice import read_options
from hf_quzo.tasks.template import parse

POOL_FILE = "public_texts.json"
FORMAT_VERSION = 1
MAX_PUBLIC_TEXTS = 20_000

TaskSource = Source | tuple[Source, TaskOptions]


def read_source(source: TaskSource) -> tuple[Table, TaskOptions]:
    rows, options = source if isinstance(source, tuple) else (source, TaskOptions())
    return read_splits(rows, encoding=options.encoding)[0], options


def read_pool(sources: Sequence[TaskSource]) -> list[PublicText]:
    if isinstance(sources, str | Path):
        sources = [sources]
    pool = [text for source in sources for text in texts_of(*read_source(source))]
    check_pool_size(len(pool))
    return pool


def check_pool_size(count: int) -> None:
    if count > MAX_PUBLIC_TEXTS:
        raise QuZOError(f"{count:,} public texts are past the limit of {MAX_PUBLIC_TEXTS:,}. Give a part of them.")


def texts_of(table: Table, options: TaskOptions) -> list[PublicText]:
    """What a prompt would hold of each row. Labels, ids and rows too long for any request stay behind."""
    check_pool_size(len(table.rows))
    text_columns, choice_columns = _columns_of(table, options)
    texts = []
    for row in table.rows:
        fields = [as_text(lookup(row, name)) for name in text_columns]
        choices = [option.text for option in read_options(row, choice_columns)] if choice_columns else []
        if any(fields) and sum(map(len, fields + choices)) <= Limits().characters:
            texts.append(PublicText(fields=fields, options=choices))
    if not texts:
        raise QuZOError(f"Found no public texts in {table.name}. Give a file with a column of text.")
    return texts


def _columns_of(table: Table, options: TaskOptions) -> tuple[list[str], list[str]]:
    """Those with the texts, and those with a question's options."""
    if len(table.columns) == 1:
        return table.columns, []
    rows = columns.sample_rows(table)
    described = [columns.describe(name, rows) for name in table.columns if name != options.label_column]
    choices = list(options.choice_columns or columns.find_choice_columns(described, rows))
    named = parse(options.template)[1] if options.template else options.text_columns
    if named:
        return [table.column(name) for name in dict.fromkeys(named)], choices
    others = [column for column in described if column.name not in choices]
    return [column.name for column in columns.find_input_columns(others, rows)], choices


def save_pool(pool: list[PublicText], folder: Path) -> None:
    write_json(folder / POOL_FILE, {"format_version": FORMAT_VERSION, "texts": pool})


def load_pool(folder: Path) -> list[PublicText]:
    """Empty for a generator that has none."""
    path = folder / POOL_FILE
    if not path.exists():
        return []
    try:
        record = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise QuZOError(f"{path} is damaged. Restore it from a copy.") from None
    check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
    return checked_pool(record.get("texts"), str(path))


def checked_pool(texts: Any, origin: str) -> list[PublicText]:
    """A pool that came from a file or a server."""
    try:
        pool = [PublicText(fields=_strings(text["fields"]), options=_strings(text["options"])) for text in texts]
    except (KeyError, TypeError):
        raise QuZOError(f"The public texts of {origin} are damaged. The provider must publish them again.") from None
    check_pool_size(len(pool))
    return pool


def _strings(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise TypeError
    return [as_text(value) for value in values]
