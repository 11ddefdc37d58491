"""Stands public texts, labelled by a local model, in for the private rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Example, Table, UnusableRow, hold_out, read_splits
from hf_quzo.tasks.cells import column_key, label_key
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import Data

MOST_PUBLIC_ROWS = 2_000


def public_examples(source: Source, private: Data, console: Console, encoding: str | None = None) -> list[Example]:
    """Without labels. A public row that repeats a private one is left out."""
    task = private.task
    table = _with_columns(read_splits(source, task.input_columns, encoding)[0], task.input_columns)
    secret, examples, repeats = {_key(example) for example in private.train}, list[Example](), 0
    for row in table.rows:
        try:
            example = task.example(row, labelled=False)
        except UnusableRow:
            continue
        repeats += _key(example) in secret
        examples += [example] * (_key(example) not in secret)
    if repeats:
        console.say(f"Left out  {repeats:,} public rows that are also private ones")
    if len(examples) < 2:
        raise QuZOError(f"{table.name} has too few usable rows that are not private. Give other public texts.")
    return examples[:MOST_PUBLIC_ROWS]


def labelled_locally(
    examples: list[Example], private: Data, model: str, folder: Path, settings: dict[str, Any], console: Console
) -> list[Example]:
    """Tunes `model` on the private rows, on this machine, and keeps it in `folder`."""
    from hf_quzo.tasks.scorers import scorer_for
    from hf_quzo.workflow.job import Job
    from hf_quzo.workflow.opening import open_model, open_tokenizer
    from hf_quzo.workflow.output import RESULTS_FILE, RunFolder
    from hf_quzo.workflow.report import verdict
    from hf_quzo.workflow.stages import tune

    if not (folder / RESULTS_FILE).exists():
        run, data = RunFolder(folder, model, overwrite=True), replace(private)
        data.train, data.held_out = hold_out(private.train)
        run.match({"model": model})
        console.say(f"Local     {verdict(tune(Job.prepare(model, data, settings, None), run, None, console))}")
    tuned = open_model(str(folder))
    scorer = scorer_for(private.task, open_tokenizer(str(folder)), tuned.config)
    rows = scorer.encode_all(examples)[0]
    with console.bar("Labelling public texts", len(rows), "row") as bar:
        predictions = scorer.predict(tuned, rows, advance=bar.update)
    if len({prediction.answer for prediction in predictions}) == 1:
        console.say("Note      All public texts got the same label. Give more varied ones, or more --local_steps.")
    return [replace(row.example, gold=prediction.answer) for row, prediction in zip(rows, predictions, strict=True)]


def _key(example: Example) -> tuple[str, ...]:
    return tuple(map(label_key, (*example.prompt.values, *example.candidates)))


def _with_columns(table: Table, wanted: list[str]) -> Table:
    """A public file with one column of text serves, whatever that column is called."""
    if len(wanted) == len(table.columns) == 1 and column_key(wanted[0]) != column_key(table.columns[0]):
        return replace(table, columns=wanted, rows=[{wanted[0]: row[table.columns[0]]} for row in table.rows])
    for name in wanted:
        table.column(name)
    return table
