"""JSON and JSON Lines. Either may be saved under the other's extension."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files.packing import read_text, suffix_of
from hf_quzo.tasks.files.table import Style, Table, check_size, table_from_records

_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep a byte-order mark at each seam


def read(path: Path, expected: Sequence[str], encoding: str | None = None) -> Table:
    text, encoding = read_text(path, encoding)
    check_size(path.name, cells=sum(map(text.count, ",[{")) // 2)  # each could start a value
    values = list(_values(text, path.name))
    records = [value for _, value in values]
    lines = [line for line, value in values if value]
    style = Style("jsonl", encoding)
    is_one_line_of_jsonl = suffix_of(path) != ".json" and records and isinstance(records[0], dict)
    rows = _split_rows(records[0], path.name) if len(records) == 1 else None
    if rows is not None:
        records = rows
        style = Style("json", encoding, split=True)
    elif len(records) == 1 and not is_one_line_of_jsonl:
        records, container = _unwrap(records[0], path.name)
        style = Style("json", encoding, container=container)
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise QuZOError(f'{path.name}, row {number}: each row must be an object, such as {{"text": "..."}}.')
    return replace(table_from_records(path.name, records, style), lines=lines if style.format == "jsonl" else ())


def write(table: Table, path: Path) -> None:
    if table.style.format == "jsonl":
        text = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in table.rows)
    else:
        document: Any = {table.style.container: table.rows} if table.style.container else table.rows
        if table.style.split:
            document = {"columns": table.columns, "data": [list(map(row.get, table.columns)) for row in table.rows]}
        text = json.dumps(document, ensure_ascii=False, default=str, indent=2) + "\n"
    path.write_bytes(text.encode(errors="backslashreplace"))


def cell_text(value: Any) -> str:
    """A value as one cell of a flat file."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    count = 0
    line = 1
    counted = 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise QuZOError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). Correct it there."
            ) from None
        except (RecursionError, ValueError):
            raise QuZOError(f"{name}, row {count + 1}: a value is too long or too deeply nested. Remove it.") from None
        count += 1
        check_size(name, rows=count)
        line += text.count("\n", counted, start.start())
        counted = start.start()
        yield line, value


def _split_rows(document: Any, name: str) -> list[dict[str, Any]] | None:
    """The rows of pandas' orient="split", or None for any other layout."""
    if not isinstance(document, dict) or document.keys() - {"index"} != {"columns", "data"}:
        return None
    columns = document["columns"]
    data = document["data"]
    if not isinstance(columns, list) or not isinstance(data, list) or not all(isinstance(row, list) for row in data):
        return None
    for number, row in enumerate(data, 1):
        if len(row) != len(columns):
            raise QuZOError(f"{name}, row {number}: there are {len(columns)} columns, and it has not as many cells.")
    return [dict(zip(map(str, columns), row, strict=True)) for row in data]


def _unwrap(document: Any, name: str) -> tuple[list[Any], str | None]:
    """The rows of a JSON document, and the key that holds them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document], None
    holders = [key for key, value in document.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if len(holders) > 1:
        raise QuZOError(f"{name} holds several lists of rows: {listed(holders)}. Save each as a file of its own.")
    if holders:
        return document[holders[0]], holders[0]
    if all(key.isdigit() and isinstance(row, dict) for key, row in document.items()):  # pandas' orient="index"
        return list(document.values()), None
    # By column, as pandas and datasets write a table.
    columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
    if columns and all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return [{key: column[i] for key, column in zip(document, columns, strict=True)} for i in columns[0]], None
    return [document], None
