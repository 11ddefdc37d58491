"""Reads and writes one file, in the format that its content or its name shows."""

import gzip
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from hf_quzo.errors import QuZOError
from hf_quzo.storage import write_json, writing_file
from hf_quzo.tasks.files.packing import is_packed, suffix_of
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

__all__ = ["FORMATS", "format_of", "read_table", "write_json", "write_table"]


def read_table(path: str | Path, expected: Sequence[str] = (), encoding: str | None = None) -> Table:
    """Read a data file. `expected` names columns that it should have, which helps to find its header."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise QuZOError(f"There is no file {path}. Check the path.")
    check_size(path.name, size=path.stat().st_size)
    with path.open("rb") as file:
        kind = _SIGNATURES.get(file.read(4)) or format_of(path)
    table = _module(kind).read(path, expected, encoding)
    if not table.rows:
        raise QuZOError(f"{path.name} has no rows. It needs column names and at least one row of data.")
    if encoding is None and not table.style.encoding.startswith("utf-8"):
        table.notes.append(f"read as {table.style.encoding}; if letters look wrong, name another with --encoding")
    return table


def write_table(table: Table, path: str | Path) -> None:
    """Write in the format of the path's extension: as the table was saved, if it came in that format."""
    path = Path(path).expanduser()
    kind = format_of(path)
    style = table.style
    read_as = FORMATS.get(suffix_of(Path(table.name)))  # Excel's "Unicode text" is a .txt with tabs
    if kind != style.format and not (kind == read_as and _module(kind) is _module(style.format)):
        style = Style(kind, delimiter="\t" if kind == "tsv" else ",")
    with writing_file(path) as draft:
        _module(kind).write(replace(table, style=style), draft)
        if is_packed(path):
            draft.write_bytes(gzip.compress(draft.read_bytes()))


def format_of(path: Path) -> str:
    if suffix_of(path) not in FORMATS:
        raise QuZOError(f"{path.name} is not in a supported format. Use {_SUPPORTED}.")
    return FORMATS[suffix_of(path)]


def _module(kind: str) -> ModuleType:
    # On demand, because openpyxl and pyarrow are slow to import.
    return import_module(f"{__package__}.{_MODULES.get(kind, kind)}")
