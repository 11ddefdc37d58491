"""The rows of one file, with what it takes to write them back the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import MAX_DEPTH, column_key, is_too_deep, listed, lookup

MAX_BYTES = 512 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 50_000_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_ROW_CHARACTERS = 8 * MAX_CELL_CHARACTERS


@dataclass(frozen=True)
class Style:
    """How a file was saved."""

    format: str = "jsonl"
    encoding: str = "utf-8"
    delimiter: str = ","
    newline: str = "\n"
    has_header: bool = True
    container: str | None = None  # the sheet, or the JSON key, that holds the rows
    schema: Any = None  # a Parquet file's column types
    split: bool = False  # JSON as pandas' orient="split" lays it out


@dataclass
class Table:
    """Rows by column name. Cells are as the file has them: nothing is converted to a number or to "missing"."""

    name: str
    columns: list[str]
    rows: list[dict[str, Any]]
    style: Style = Style()
    notes: list[str] = field(default_factory=list)  # what was skipped or guessed, for the user to check
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for the integer columns of a Hub data set
    typed_columns: tuple[str, ...] = ()  # read from a CSV, so they go back into one exactly as they were
    lines: Sequence[int] = ()  # on which the rows begin
    parts: Sequence["Table"] = ()  # that were joined to make this one

    def place(self, number: int) -> str:
        """Where a row is, counting from 1, for a message."""
        for part in self.parts:
            if number <= len(part.rows):
                return part.place(number)
            number -= len(part.rows)
        if number <= len(self.lines):
            return f"{self.name}, line {self.lines[number - 1]}"
        return f"{self.name}, row {number}"

    def column(self, name: str) -> str:
        """The table's own spelling of a column, which may be nested (`answers.text`)."""
        if name in self.columns:
            return name
        for column in self.columns:
            if column_key(column) == column_key(name):
                return column
        if "." in name and any(lookup(row, name) is not None for row in self.rows):
            return name
        raise QuZOError(f"{self.name} has no column {name!r}. Its columns are {listed(self.columns)}.")


def check_size(name: str, *, size: int = 0, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    """Refuse input past the limits. Readers call this as soon as they know a figure."""
    if size > MAX_BYTES:
        raise QuZOError(f"{name} holds more than the limit of {MAX_BYTES // 2**20} MiB. Use a part of its rows.")
    if rows > MAX_ROWS:
        raise QuZOError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Use a part of them.")
    if columns > MAX_COLUMNS:
        raise QuZOError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")
    if cells > MAX_CELLS:
        raise QuZOError(f"{name} has more than the limit of {MAX_CELLS:,} cells. Keep the columns that you need.")


def table_from_records(name: str, records: list[dict[str, Any]], style: Style = Style()) -> Table:
    """A table from mappings, whose keys may differ from row to row."""
    columns = list(dict.fromkeys(key for record in records for key in record))
    check_size(name, rows=len(records), columns=len(columns))
    for number, record in enumerate(records, 1):
        if is_too_deep(record):
            raise QuZOError(f"{name}, row {number}: a value is nested past the limit of {MAX_DEPTH} levels. Remove it.")
    rows = [record for record in records if record]
    notes = [f"skipped {len(records) - len(rows)} empty rows"] if len(rows) < len(records) else []
    return Table(name, columns, rows, style, notes)


def joined(tables: Sequence[Table]) -> Table:
    """Their rows as one table, which has the first one's name and style."""
    first = tables[0]
    if len(tables) == 1:
        return first
    check_size(first.name, rows=sum(len(table.rows) for table in tables))
    columns: dict[str, str] = {}
    rows = []
    for table in tables:
        names = {name: columns.setdefault(column_key(name), name) for name in table.columns}
        rows += [{names[name]: cell for name, cell in row.items()} for row in table.rows]
    notes = first.notes + [note for table in tables[1:] for note in (f"added {table.name}", *table.notes)]
    return replace(first, columns=list(columns.values()), rows=rows, notes=notes, parts=tuple(tables))


def have_like_columns(tables: Sequence[Table]) -> bool:
    """Whether they have the same columns, or share two or more to which some only add."""
    keys = [set(map(column_key, table.columns)) for table in tables]
    shared = set.intersection(*keys)
    return shared == set.union(*keys) or (len(shared) > 1 and shared in keys)
