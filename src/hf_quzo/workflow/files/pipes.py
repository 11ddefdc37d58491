"""Rows from standard input, and to standard output."""

import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Table, Task, read_table, write_table
from hf_quzo.tasks.cells import column_key
from hf_quzo.tasks.files.decoding import decode
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import MAX_BYTES, Style, check_size

STANDARD_STREAM = "-"
_NAME = "standard input"
_LINES = "lines"


def read_standard_input(task: Task, encoding: str | None) -> Table:
    """JSON, a table whose first line names the task's columns, or else one text a line."""
    if sys.stdin.isatty():
        raise QuZOError("Give --data, or pipe rows in.")
    data = sys.stdin.buffer.read(MAX_BYTES + 1)
    check_size(_NAME, size=len(data))
    text = decode(data, _NAME, encoding)[0]
    columns = task.input_columns
    header = {column_key(cell.strip('" ')) for cell in re.split(r"[,;|\t]", text.lstrip().partition("\n")[0])}
    is_json = bool(re.match(r'\s*(\[\s*)?\{\s*"', text))
    if not is_json and column_key(columns[0]) not in header and (len(columns) == 1 or getattr(task, "chat", False)):
        lines = text.removesuffix("\n").split("\n")
        return Table(_NAME, columns, [{columns[0]: line.removesuffix("\r")} for line in lines], Style(_LINES))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{_NAME}.{'jsonl' if is_json else 'csv'}")
        path.write_bytes(data)
        return read_table(path, columns, encoding)


def write_standard_output(table: Table) -> None:
    """A table keeps its format. Lines of text get a line each, with the prediction alone."""
    if table.style.format == _LINES:
        name = next(column for column in reversed(table.columns) if column.startswith("prediction"))
        data = "".join(cell_text(row[name]).replace("\n", "\\n") + "\n" for row in table.rows).encode()
    else:
        kind = table.style.format if table.style.format in ("csv", "tsv", "json") else "jsonl"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"rows.{kind}")
            write_table(replace(table, name=""), path)
            data = path.read_bytes()
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
