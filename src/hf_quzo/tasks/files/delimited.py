"""CSV and TSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import clevercsv

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import column_key
from hf_quzo.tasks.files.grid import Line, table_from_grid
from hf_quzo.tasks.files.packing import read_text, suffix_of
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import MAX_CELL_CHARACTERS, MAX_ROW_CHARACTERS, Style, Table, check_size

_DELIMITERS = ["\t", ";", "|", ","]
_SAMPLE_CHARACTERS = 30_000
_LINE = re.compile(r"(?!\Z)[^\r\n]*(?:\r\n|\r|\n|\Z)")
_NO_DELIMITER = "\0"  # which decoded text never holds
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?=[\r\n])', re.IGNORECASE)
_FORMULA_START = re.compile(r"\s*[=+@-]")
_HARMLESS = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?%?\s*")  # a number, or a sign alone


def read(path: Path, expected: Sequence[str], encoding: str | None = None) -> Table:
    text, encoding = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() :]
    delimiter = hint[1] if hint else _find_delimiter(text, expected)
    grid = _parse(text, delimiter, path.name)
    if delimiter == _NO_DELIMITER:
        delimiter = "\t" if suffix_of(path) == ".tsv" else ","
    line_end = re.search(r"\r\n|\n|\r", text)
    style = Style("tsv" if delimiter == "\t" else "csv", encoding, delimiter, line_end[0] if line_end else "\n")
    table = table_from_grid(path.name, grid, style, expected)
    return replace(table, typed_columns=tuple(table.columns))


def write(table: Table, path: Path) -> None:
    style = table.style
    lines: list[str] = []
    # The writer quotes only the line breaks that its own line end has.
    writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=style.delimiter, lineterminator="\r\n")
    forms = {column: cell_text if column in table.typed_columns else _never_a_formula for column in table.columns}
    if style.has_header:
        writer.writerow(form(column) for column, form in forms.items())
    writer.writerows([form(row.get(column)) for column, form in forms.items()] for row in table.rows)
    text = "".join(line.removesuffix("\r\n") + style.newline for line in lines)
    try:
        path.write_bytes(text.encode(style.encoding))
    except UnicodeEncodeError:  # generated text that the legacy encoding lacks; the mark tells Excel so
        path.write_bytes(text.encode("utf-8-sig", errors="replace"))


def _never_a_formula(value: Any) -> str:
    text = cell_text(value)
    return "'" + text if _FORMULA_START.match(text) and not _HARMLESS.fullmatch(text) else text


def _find_delimiter(text: str, expected: Sequence[str]) -> str:
    sample = text[:_SAMPLE_CHARACTERS]
    top = {column_key(line.strip('" ')) for line in sample.splitlines()[:5]}
    if len(expected) == 1 and column_key(expected[0]) in top:
        return _NO_DELIMITER
    dialect = clevercsv.Detector().detect(sample, delimiters=_DELIMITERS, method="consistency")
    return (dialect and dialect.delimiter) or _NO_DELIMITER


def _parse(text: str, delimiter: str, name: str) -> list[Line]:
    """Follow the quoting rules, unless the file was clearly written without any, as TSV often is."""
    try:
        grid = _lines(text, delimiter, name, csv.QUOTE_MINIMAL)
    except csv.Error as error:
        grid = None
        fault = QuZOError(str(error))
    if grid is not None and (delimiter != "\t" or '"' not in text):
        return grid
    with suppress(csv.Error):
        plain = _lines(text, delimiter, name, csv.QUOTE_NONE)
        is_regular = len({len(cells) for _, cells in plain if cells}) == 1
        header_is_quoted = text.lstrip().startswith('"')
        if is_regular and not header_is_quoted and (grid is None or len(plain) > len(grid)):
            return plain
    if grid is None:
        raise fault
    return grid


def _lines(text: str, delimiter: str, name: str, quoting: Any) -> list[Line]:
    is_spaced = f'{delimiter} "' in text and f'{delimiter}"' not in text  # a, "b, c"
    lines: list[Line] = []
    number = 1
    row_start = 0
    cell_count = 0

    def source() -> Iterator[str]:
        nonlocal row_start
        for index, line in enumerate(_LINE.finditer(text), 1):
            row_start = line.start() if index == number else row_start
            if line.end() - row_start > MAX_ROW_CHARACTERS:
                raise QuZOError(f"{name}, line {number}: a row is past the limit of {MAX_ROW_CHARACTERS:,} characters.")
            yield line[0]

    reader = csv.reader(source(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)
    try:
        for cells in reader:
            lines.append((number, cells))
            number = reader.line_num + 1
            cell_count += len(cells)
            check_size(name, rows=len(lines) - 1, columns=len(cells), cells=cell_count)
    except csv.Error as error:
        cause = (
            f"a cell is past the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
            if "limit" in str(error)
            else 'a quoted cell does not end properly. Close the quote, and write a quote inside it as "".'
        )
        raise csv.Error(f"{name}, line {number}: {cause}") from None
    return lines
