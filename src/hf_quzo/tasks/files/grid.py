"""From a spreadsheet's grid of cells to named columns: finds the header and skips what is not data."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import as_text, column_key, label_key, listed
from hf_quzo.tasks.files.table import Style, Table, check_size

Line = tuple[int, list[Any]]  # a line's number in the file, and its cells

_MAX_TITLE_LINES = 20
_SAMPLE_LINES = 200
_USUAL_NAME = re.compile(r"(id|text|message|sentence|content|body|comment|review|tweet|question|prompt|input)s?")
_DIGITS = re.compile(r"\d+")
_VALUE = re.compile(r"[-+]?\d[\d\s.,:/T-]*")  # a number, date or time, which no header would be


def table_from_grid(name: str, grid: list[Line], style: Style, expected: Sequence[str] = ()) -> Table:
    """`expected` names columns that the caller will ask for, which settles where the header is."""
    lines = [(number, cells) for number, cells in grid if _filled(cells)]
    if not lines:
        return Table(name, [], [], style)
    start = _header_index(lines, expected)
    header = lines[start][1]
    body = lines[start + 1 :]
    check_size(name, rows=len(body), columns=len(header))
    data = [line for line in body if not _repeats(line[1], header)]
    if has_header := _names_all(header, expected) or not _is_data(header, data):
        columns = _column_names(name, header, data)
    else:
        data = lines[start:]
        columns = {index: f"column{index + 1}" for index in range(len(header))}
    _check_widths(name, data, len(header), style)
    rows = [{column: cells[i] if i < len(cells) else None for i, column in columns.items()} for _, cells in data]
    skipped = {
        "lines above the header": start,
        "empty rows": len(grid) - len(lines),
        "repeats of the header": len(body) - len(data) if has_header else 0,
    }
    notes = [f"skipped {count} {what}" for what, count in skipped.items() if count]
    if not has_header:
        notes.append(f"found no header, so the columns are {listed(columns.values())}")
    return Table(
        name, list(columns.values()), rows, replace(style, has_header=has_header), notes, lines=[n for n, _ in data]
    )


def _filled(cells: list[Any]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def _header_index(lines: list[Line], expected: Sequence[str]) -> int:
    top = [cells for _, cells in lines[:_MAX_TITLE_LINES]]
    for index, cells in enumerate(top):
        if _names_all(cells, expected):
            return index
    usual = Counter(_filled(cells) for _, cells in reversed(lines[:_SAMPLE_LINES])).most_common(1)[0][0]
    # A header may leave one column unnamed, as pandas does its index.
    wide = [index for index, cells in enumerate(top) if _filled(cells) >= max(usual - 1, min(usual, 2))]
    if not wide:
        return 0
    # A title block can be as wide as the table ("Exported:, 3 May"), but an empty line sets it apart.
    for index in wide[1:4]:
        follows_gap = lines[index][0] > lines[index - 1][0] + 1
        if follows_gap and _looks_like_header(top[index], lines[index + 1 :]):
            return wide[0] if _looks_like_header(top[wide[0]], lines[index + 1 :]) else index
    return wide[0]


def _names_all(cells: list[Any], expected: Sequence[str]) -> bool:
    return bool(expected) and set(map(column_key, expected)) <= {column_key(as_text(cell)) for cell in cells}


def _looks_like_header(cells: list[Any], below: list[Line]) -> bool:
    names = [text for text in map(as_text, cells) if text]
    is_plain = all(len(name.split()) <= 4 and name[-1] not in ":." and not _VALUE.fullmatch(name) for name in names)
    return is_plain and not _is_data(cells, below)


def _repeats(cells: list[Any], header: list[Any]) -> bool:
    return len(header) > 1 and cells == header


def _is_data(first: list[Any], below: list[Line]) -> bool:
    """A first line is data when one of its cells is like those lower down, and none is plainly a name."""
    columns = [[label_key(cells[i]) for _, cells in below[:_SAMPLE_LINES] if i < len(cells)] for i in range(len(first))]
    keys = map(label_key, first)
    pairs = [(key, list(filter(None, column))) for key, column in zip(keys, columns, strict=True) if key]
    if any(_heads(key, column) for key, column in pairs):
        return False
    if len(first) > 1 and any(_recurs(key, column) for key, column in pairs):
        return True
    # A survey's header has sentences too, but then a cell that its few values never repeat gives it away.
    heads_labels = any(key not in column and len(set(column)) <= len(column) / 4 for key, column in pairs if column)
    return not heads_labels and any(_is_one_of_many_sentences(key, column) for key, column in pairs)


def _recurs(cell: str, column: list[str]) -> bool:
    """As a label does, or the same words with other numbers."""
    if column.count(cell) >= 2:
        return True
    shapes = [_DIGITS.sub("0", text) for text in column]
    return not _VALUE.fullmatch(cell) and shapes.count(_DIGITS.sub("0", cell)) >= 2


def _is_one_of_many_sentences(cell: str, column: list[str]) -> bool:
    return _is_sentence(cell) and sum(map(_is_sentence, column)) > len(column) / 2


def _is_sentence(text: str) -> bool:
    return len(text.split()) > 4 or text.endswith(("?", "!", "\u3002"))


def _heads(cell: str, column: list[str]) -> bool:
    """Whether the cell is a usual name, a word or two above sentences, or a word above numbers."""
    if cell in column or not column or _VALUE.fullmatch(cell):
        return False
    above_sentences = len(cell.split()) <= 2 and cell[-1].isalnum() and all(len(text.split()) > 3 for text in column)
    return bool(_USUAL_NAME.fullmatch(cell)) or above_sentences or all(map(_VALUE.fullmatch, column))


def _column_names(name: str, header: list[Any], data: list[Line]) -> dict[int, str]:
    columns = {}
    for index, cell in enumerate(header):
        if title := " ".join(as_text(cell).split()):
            columns[index] = title
        elif any(_filled(cells[index : index + 1]) for _, cells in data):
            columns[index] = f"column{index + 1}"
    counts = Counter(map(column_key, columns.values()))
    if twice := [column for column in columns.values() if counts[column_key(column)] > 1]:
        raise QuZOError(f"{name} has the same column more than once: {listed(twice)}. Rename or delete one.")
    return columns


def _check_widths(name: str, data: list[Line], width: int, style: Style) -> None:
    for number, cells in data:
        if _filled(cells[width:]):
            raise QuZOError(
                f"{name}, line {number}: {len(cells)} cells, but the header has {width}. "
                f"Put double quotes around text that contains {style.delimiter!r}."
            )
