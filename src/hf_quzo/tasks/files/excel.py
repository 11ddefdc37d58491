"""Excel workbooks (xlsx)."""

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils.escape import unescape

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.files.grid import Line, table_from_grid
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import Style, Table, check_size

_LAST_ROW = 2**20  # of a sheet in Excel


def read(path: Path, expected: Sequence[str], encoding: str | None = None) -> Table:
    """Read the visible sheet with the most rows, so that a cover sheet does no harm."""
    try:
        sheets = _visible_sheets(path)
    except QuZOError:
        raise
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:  # SyntaxError: broken XML
        raise QuZOError(f"{path.name} is not a readable xlsx workbook ({error}). Save it again as xlsx.") from None
    title = max(sheets, key=lambda title: sum(bool(cells) for _, cells in sheets[title]), default="")
    grid = sheets.get(title, [])
    width = max((len(cells) for _, cells in grid), default=0)
    check_size(path.name, cells=width * sum(bool(cells) for _, cells in grid))
    padded = [(number, cells + [None] * (width - len(cells)) if cells else []) for number, cells in grid]
    table = table_from_grid(path.name, padded, Style("xlsx", container=title), expected)
    if len(sheets) > 1:
        table.notes.append(f"read the sheet {title!r}, the longest of {len(sheets)}")
    return table


def write(table: Table, path: Path) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet(table.style.container)
    if table.style.has_header:
        sheet.append([_cell(sheet, column) for column in table.columns])
    for row in table.rows:
        sheet.append([_cell(sheet, row.get(column)) for column in table.columns])
    workbook.save(path)


def _visible_sheets(path: Path) -> dict[str, list[Line]]:
    with zipfile.ZipFile(path) as archive:
        check_size(path.name, size=sum(member.file_size for member in archive.infolist()))
        for member in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            with archive.open(member) as sheet:  # counting tags is far quicker than parsing them
                counts = [(part.count(b"</row>"), part.count(b"</c>")) for part in iter(lambda: sheet.read(2**20), b"")]
            check_size(path.name, rows=sum(rows for rows, _ in counts) - 1, cells=sum(cells for _, cells in counts))
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which we do not read
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return {s.title: _lines(s, path.name) for s in workbook.worksheets if s.sheet_state == "visible"}


def _lines(sheet: Any, name: str) -> list[Line]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    lines: list[Line] = []
    count = size = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_value(cell) for cell in row]
        count += len(cells)
        size += sum(len(cell) for cell in cells if isinstance(cell, str))
        while cells and cells[-1] is None:
            cells.pop()
        rows = number - 1 if cells or number > _LAST_ROW else 0
        check_size(name, size=size, rows=rows, columns=len(cells), cells=count)
        lines.append((number, cells))
    while lines and not lines[-1][1]:  # formatted but empty
        lines.pop()
    return lines


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if type(cell.value) is int and len(cell.number_format) > 1 and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))  # 7 shown as 007
    return cell.value


def _cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str | list | dict | bytes) and getattr(value, "tzinfo", None) is None:
        return value
    cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", cell_text(value)))
    cell.data_type = "s"  # or openpyxl stores text that starts with "=" as a formula
    return cell
