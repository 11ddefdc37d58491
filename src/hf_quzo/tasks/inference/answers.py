"""How the answers of a multiple-choice table name their options."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import as_text, listed, lookup
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.multiple_choice import ANSWER_FORMATS, find_answer, read_options


def _fits(column: Column, choices: list[str], rows: list[dict[str, Any]]) -> dict[str, float]:
    """For each answer format, the share of the column's cells that name an option of their row."""
    pairs = [(read_options(row, choices), cell) for row in rows if as_text(cell := lookup(row, column.name))]
    found = {name: sum(find_answer(*pair, name) is not None for pair in pairs) for name in ANSWER_FORMATS}
    return {name: count / max(len(pairs), 1) for name, count in found.items()}


def naming_options(columns: list[Column], choices: list[str], rows: list[dict[str, Any]]) -> list[Column]:
    return [column for column in columns if choices and max(_fits(column, choices, rows[:100]).values()) > 0.5]


def answer_format(table: Table, choices: list[str], label: Column) -> str:
    fits = _fits(label, choices, guess.sample_rows(table))
    best = max(fits, key=fits.__getitem__)
    if fits[best] <= 0.5:
        raise QuZOError(
            f"The column {label.name!r} does not name the options in {listed(choices)} by key, letter, position or "
            "text. Give --label_column, or another --task."
        )
    if best == "index" and fits["number"] == fits["index"]:
        raise QuZOError(
            f"The answers in {label.name!r} could count from 0 or from 1. Give --answer_format index (0) or number (1)."
        )
    return best
