"""`predict`: the same rows again, with the model's answer added to each."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Generation, Regression
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.answers import check_output, free_names, rows_to_answer, with_answers
from hf_quzo.workflow.files.data import count_reasons
from hf_quzo.workflow.files.opening import model_name
from hf_quzo.workflow.files.pipes import STANDARD_STREAM, read_standard_input, write_standard_output
from hf_quzo.workflow.predictor import Predictor, task_for
from hf_quzo.workflow.reports.preview import losses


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
    overwrite: bool = False,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return the rows with `prediction` and, where the task has one, `confidence`.

    Args:
        model: A folder, a Hub id or a GGUF file from `train`.
        data: As for `train`, or "-" for standard input: a table with a header, JSON, or one text a line.
        output: A file for the rows, in the format that its name says, or "-" for standard output.
        task_file: The task that was saved with another model.
        batch_size: Rows at a time. Unset, as in training.
        max_length: Tokens a row.
        max_new_tokens: The longest text to generate.
        encoding: Of a text file. Unset, it is detected.
        overwrite: Replace `output`, even if it is not an unedited output of hf_quzo.
        quiet: Print no progress.

    Example:
        ```python
        rows = workflow.predict("out", "new_tickets.csv", "answers.csv")
        ```
    """
    is_piped = isinstance(output, str) and output == STANDARD_STREAM
    model = model_name(model)
    console = Console(quiet, to_stderr=is_piped)
    check_output(None if is_piped else output, data, model, task_file, overwrite=overwrite)
    task = task_for(model, task_file, max_length=max_length, max_new_tokens=max_new_tokens)
    if isinstance(data, str) and data == STANDARD_STREAM:
        data = read_standard_input(task, encoding)
    table = rows_to_answer(data, task, console, encoding)
    predictor = Predictor.from_pretrained(model, task=task, batch_size=batch_size)
    with console.bar("Predicting", len(table.rows), "row") as bar:
        answers = predictor.answer(table.rows, bar.update, table.place)
    if not answers.found:
        raise QuZOError(f"No row of {table.name} can be used: {count_reasons(answers.skipped)}.")
    for line in losses(answers.skipped, answers.truncated, "No answer"):
        console.say(line)
    names = ["prediction"] if isinstance(task, Generation | Regression) else ["prediction", "confidence"]
    rows = with_answers(table, answers.found, names, None if is_piped else output, console)
    if is_piped:
        write_standard_output(replace(table, columns=table.columns + free_names(table, names), rows=rows))
    return rows
