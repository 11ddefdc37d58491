"""The rows that a model is to answer, and the same rows with its answers."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from hf_quzo.tasks import Table, Task, write_table
from hf_quzo.tasks.cells import column_key
from hf_quzo.tasks.files import Source, format_of
from hf_quzo.wording import counted
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import rows_to_score
from hf_quzo.workflow.files.destinations import check_destination, note_as_ours


def rows_to_answer(data: Source, task: Task, console: Console, encoding: str | None = None) -> Table:
    table = rows_to_score(data, task, encoding)
    for column in task.input_columns:
        table.column(column)
    for note in table.notes:
        console.say(f"Note      {table.name}: {note}")
    return table


def with_answers(
    table: Table, answers: dict[int, tuple[Any, Any]], names: list[str], output: str | Path | None, console: Console
) -> list[dict[str, Any]]:
    """The table's rows with new columns of these names, also written to `output`."""
    names = free_names(table, names)
    rows = [row | dict(zip(names, answers.get(i, (None, None)), strict=False)) for i, row in enumerate(table.rows)]
    if output is not None:
        write_table(replace(table, columns=table.columns + names, rows=rows), output)
        note_as_ours(output)
        console.say(f"Wrote {counted(len(rows), 'row')} to {output}, adding {' and '.join(names)}.")
    return rows


def check_output(output: str | Path | None, *inputs: object, overwrite: bool = False) -> None:
    if output is not None:
        format_of(Path(output))
        check_destination(output, *inputs, overwrite=overwrite)


def free_names(table: Table, names: list[str]) -> list[str]:
    """The names, numbered if the table already has such a column."""
    taken = set(map(column_key, table.columns))
    numbered = ([name if n == 1 else f"{name}_{n}" for name in names] for n in count(1))
    return next(choice for choice in numbered if taken.isdisjoint(map(column_key, choice)))
