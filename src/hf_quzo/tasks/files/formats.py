"""Reads and writes one file, in the format that its content or its name shows."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.files.table import Style, Table, check_size

FORMATS = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_MODULES = {"csv": "delimited", "tsv": "delimited", "json": "records", "jsonl": "records", "xlsx": "excel"}
_SIGNATURES = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}
_SUPPORTED = ".csv, .tsv, .json, .jsonl, .parquet or .xlsx"


def read_table(path: str | Path, expected: Sequence[str] = ()) -> Table:
    """Read a data file. `expected` names columns that it should have, which helps to find its header."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise QuZOError(f"There is no file {path}. Check the path.")
    check_size(path.name, size=path.stat().st_size)
    with path.open("rb") as file:
        kind = _SIGNATURES.get(file.read(4)) or format_of(path)
    table = _module(kind).read(path, expected)
    if not table.rows:
        raise QuZOError(f"{path.name} has no rows. It needs column names and at least one row of data.")
    if not table.style.encoding.startswith("utf"):
        table.notes.append(f"read as {table.style.encoding}; save it as UTF-8 if accents look wrong")
    return table


def write_table(table: Table, path: str | Path) -> None:
    """Write in the format of the path's extension: as the table was saved, if it came in that format."""
    path = Path(path).expanduser()
    kind, style = format_of(path), table.style
    read_as = FORMATS.get(Path(table.name).suffix.lower())  # Excel's "Unicode text" is a .txt with tabs
    if kind != style.format and not (kind == read_as and _module(kind) is _module(style.format)):
        style = Style(kind, delimiter="\t" if kind == "tsv" else ",")
    with replacing(path) as draft:
        _module(kind).write(replace(table, style=style), draft)


def format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise QuZOError(f"{path.name} is not in a supported format. Use {_SUPPORTED}.")
    return FORMATS[path.suffix.lower()]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft that takes the path's place once it is whole, so a failure leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, document: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _module(kind: str) -> ModuleType:
    # On demand, because openpyxl and pyarrow are slow to import.
    return import_module(f"{__package__}.{_MODULES.get(kind, kind)}")
