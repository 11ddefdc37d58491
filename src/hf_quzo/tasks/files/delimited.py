"""CSV and TSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import column_key
from hf_quzo.tasks.files.decoding import decode
from hf_quzo.tasks.files.grid import Line, table_from_grid
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import MAX_CELL_CHARACTERS, Style, Table, check_size

_DELIMITERS = "\t;|,"  # on a tie the rarer character wins: commas turn up in any text
_NO_DELIMITER = "\0"  # which decoded text never holds
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?=[\r\n])', re.IGNORECASE)
_FORMULA_START = re.compile(r"\s*[=+@-]")
_HARMLESS = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?%?\s*")  # a number, or a sign alone


def read(path: Path, expected: Sequence[str]) -> Table:
    text, encoding = decode(path.read_bytes(), path.name)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() :]
    delimiter = hint[1] if hint else _find_delimiter(text, expected)
    grid = _parse(text, delimiter, path.name)
    if delimiter == _NO_DELIMITER:
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    line_end = re.search(r"\r\n|\n|\r", text)
    style = Style("tsv" if delimiter == "\t" else "csv", encoding, delimiter, line_end[0] if line_end else "\n")
    return table_from_grid(path.name, grid, style, expected)


def write(table: Table, path: Path) -> None:
    style, buffer = table.style, io.StringIO()
    writer = csv.writer(buffer, delimiter=style.delimiter, lineterminator=style.newline)
    if style.has_header:
        writer.writerow(map(_never_a_formula, table.columns))
    writer.writerows([_never_a_formula(row.get(column)) for column in table.columns] for row in table.rows)
    try:
        path.write_bytes(buffer.getvalue().encode(style.encoding))
    except UnicodeEncodeError:  # generated text that the legacy encoding lacks; the mark tells Excel so
        path.write_bytes(buffer.getvalue().encode("utf-8-sig", errors="replace"))


def _never_a_formula(value: Any) -> str:
    text = cell_text(value)
    return "'" + text if _FORMULA_START.match(text) and not _HARMLESS.fullmatch(text) else text


def _find_delimiter(text: str, expected: Sequence[str]) -> str:
    """The character that gives the most lines the same number of cells."""
    sample = text[: 2 * MAX_CELL_CHARACTERS]
    top = {column_key(line.strip('" ')) for line in sample[:2000].splitlines()[:5]}
    if len(expected) == 1 and column_key(expected[0]) in top:
        return _NO_DELIMITER
    agreement = {delimiter: _agreement(sample, delimiter) for delimiter in _DELIMITERS}
    best = max(agreement, key=agreement.__getitem__)
    return best if agreement[best] else _NO_DELIMITER


def _agreement(sample: str, delimiter: str) -> float:
    widths: list[int] = []
    with suppress(csv.Error):  # a fault is reported by the real parse
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
        widths.extend(len(cells) for cells in islice(reader, 200) if cells)
    counts = Counter(width for width in widths if width > 1)
    return max(counts.values()) / len(widths) if counts else 0.0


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
    source = io.StringIO(text, newline="")
    reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=is_spaced)
    lines: list[Line] = []
    number = 1
    try:
        for cells in reader:
            lines.append((number, cells))
            number = reader.line_num + 1
            check_size(name, rows=len(lines) - 1)
    except csv.Error as error:
        cause = (
            f"a cell is past the limit of {MAX_CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
            if "limit" in str(error)
            else 'a quoted cell does not end properly. Close the quote, and write a quote inside it as "".'
        )
        raise csv.Error(f"{name}, line {number}: {cause}") from None
    return lines
