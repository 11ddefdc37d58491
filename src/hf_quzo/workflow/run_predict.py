"""`predict`: the same rows again, with the model's answer added to each."""

from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import BASE_RECORD
from hf_quzo.storage import refuse_inputs
from hf_quzo.tasks import Generation, Table, Task, TaskOptions, UnusableRow, load_task, write_table
from hf_quzo.tasks.cells import column_key
from hf_quzo.tasks.files import Source, format_of
from hf_quzo.tasks.files.sources import split_files
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import adjusted, count_reasons, rows_to_score
from hf_quzo.workflow.opening import choose_batch_size, model_name, open_model, open_tokenizer, saved_task
from hf_quzo.workflow.output import RUN_FILES, WEIGHTS_FILES
from hf_quzo.workflow.preview import losses


def predict(
    model: str | Path,
    data: Source,
    output: str | Path | None = None,
    *,
    task_file: str | Path | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    max_new_tokens: int | None = None,
    encoding: str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return the rows with `prediction` and, unless it is generated text, `confidence`; write them to `output`."""
    model, console = model_name(model), Console(quiet)
    check_output(output, data, model, task_file)
    task = load_task(task_file) if task_file else saved_task(model)
    if task is None:
        raise QuZOError(f"{model} was not saved with a task. Give a folder from `quzo train`, or add --task_file.")
    task = adjusted(task, TaskOptions(max_length=max_length, max_new_tokens=max_new_tokens))
    table = rows_to_answer(data, task, console, encoding)
    answers = _answer(model, task, table, choose_batch_size(model, batch_size), console)
    names = ["prediction"] if isinstance(task, Generation) else ["prediction", "confidence"]
    return with_answers(table, answers, names, output, console)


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
    names = _free_names(table, names)
    rows = [row | dict(zip(names, answers.get(i, (None, None)), strict=False)) for i, row in enumerate(table.rows)]
    if output is not None:
        write_table(replace(table, columns=table.columns + names, rows=rows), output)
        console.say(f"Wrote {len(rows):,} rows to {output}, adding {' and '.join(names)}.")
    return rows


def check_output(output: str | Path | None, data: object, *inputs: object) -> None:
    if output is not None:
        format_of(Path(output))
        check_not_input(Path(output), data, *inputs)


def check_not_input(output: Path, data: object, *inputs: object) -> None:
    """A folder stands for the files that are read from it: a model's own, or the splits of a data set."""
    if output.expanduser().is_dir():
        raise QuZOError(f"{output} is a folder. Give a file as --output.")
    paths = [Path(source).expanduser() for source in (data, *inputs) if isinstance(source, str | Path)]
    refuse_inputs(output, *paths, *(file for path in paths if path.is_dir() for file in _files_read(path)))


def _files_read(folder: Path) -> list[Path]:
    own = [folder / name for name in (*RUN_FILES, *WEIGHTS_FILES, BASE_RECORD, "vector.json")]
    holds_a_model = any((folder / name).exists() for name in (*WEIGHTS_FILES, "vector.json"))
    return own if holds_a_model else [path for split in split_files(folder) for path in split]


def _answer(model: str, task: Task, table: Table, batch_size: int, console: Console) -> dict[int, tuple[Any, Any]]:
    """The answer and its confidence, by row number, for the rows that can have one."""
    from hf_quzo.tasks.scorers import scorer_for  # only now, so that a mistake does not wait for torch to load

    loaded = open_model(model)
    scorer = scorer_for(task, open_tokenizer(model), loaded.config)
    encoded, skipped = {}, Counter[str]()
    for index, row in enumerate(table.rows):
        try:
            encoded[index] = scorer.encode(task.example(row, labelled=False))
        except UnusableRow as reason:
            skipped[str(reason)] += 1
    if not encoded:
        raise QuZOError(f"No row of {table.name} can be used: {count_reasons(skipped)}.")
    for line in losses(skipped, sum(row.context.is_truncated for row in encoded.values()), "No answer"):
        console.say(line)
    with console.bar("Predicting", len(encoded), "row") as bar:
        predictions = scorer.predict(loaded, list(encoded.values()), batch_size, bar.update)
    return {
        index: (task.label(table.rows[index], p.answer), p.confidence and round(p.confidence, 4))
        for index, p in zip(encoded, predictions, strict=True)
    }


def _free_names(table: Table, names: list[str]) -> list[str]:
    """The names, numbered if the table already has such a column."""
    taken = set(map(column_key, table.columns))
    numbered = ([name if n == 1 else f"{name}_{n}" for name in names] for n in count(1))
    return next(choice for choice in numbered if taken.isdisjoint(map(column_key, choice)))
