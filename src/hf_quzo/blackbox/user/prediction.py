"""`predict`: the same rows again, with the provider's answer under the user's vector."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend
from hf_quzo.blackbox.user.calibration import apply_calibration
from hf_quzo.blackbox.user.losses import log_probs_of
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.vectors import load_calibrated
from hf_quzo.errors import QuZOError
from hf_quzo.storage import recover
from hf_quzo.tasks import Example, Table, Task, UnusableRow, load_task
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source
from hf_quzo.wording import counted
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.answers import check_output, rows_to_answer, with_answers
from hf_quzo.workflow.files.data import count_reasons
from hf_quzo.workflow.reports.preview import losses

BATCH_SIZE = 32


def predict(
    backend: Backend,
    vector: str | Path,
    data: Source,
    output: str | Path | None = None,
    *,
    encoding: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return the rows with `prediction` and `confidence`.

    The provider's model must read a text to answer it, so this sends the columns that the prompt holds, and no other.

    Args:
        backend: A `BlackBoxClient` or a `Provider`.
        vector: The folder that `CBPTuner` wrote.
        data: A file, a `Dataset`, a DataFrame or a list of dicts.
        output: A file to write the rows to.
        encoding: Of a text file. Unset, it is detected.
        overwrite: Replace a file of the user's at `output`.
        quiet: Print nothing.

    Example:
        ```python
        predict(client, "vector", [{"message": "Where is my parcel?"}])
        ```
    """
    folder = Path(vector).expanduser()
    recover(folder)
    console = Console(quiet)
    task = load_task(folder)
    check_output(output, data, folder, overwrite=overwrite)
    table = rows_to_answer(data, task, console, encoding)
    examples = _examples_of(table, task, console)
    requests = Requests(backend)
    z, calibration = load_calibrated(folder, requests.info["fingerprint"])

    console.say(
        f"Texts     The provider's model reads {listed(task.input_columns)} of {counted(len(examples), 'row')}."
    )
    answers = {}
    indices = list(examples)
    with console.bar("Predicting", len(indices), "row") as bar:
        for start in range(0, len(indices), BATCH_SIZE):
            batch = indices[start : start + BATCH_SIZE]
            scores = requests.scores([z], [examples[index] for index in batch])[0]
            probs = np.exp(log_probs_of(apply_calibration(calibration, scores)))
            for index, row in zip(batch, probs, strict=True):
                answers[index] = (task.label(table.rows[index], int(row.argmax())), round(float(row.max()), 4))
            bar.update(len(batch))
    truncated = sum(example in requests.truncated for example in examples.values())
    if truncated:
        console.say(
            f"Truncated {counted(truncated, 'row')} in the middle, to the server's {requests.limits.tokens:,} tokens"
        )
    return with_answers(table, answers, ["prediction", "confidence"], output, console)


def _examples_of(table: Table, task: Task, console: Console) -> dict[int, Example]:
    """By the number of the row."""
    examples = {}
    skipped: Counter[str] = Counter()
    for index, row in enumerate(table.rows):
        try:
            examples[index] = task.example(row, labelled=False)
        except UnusableRow as reason:
            skipped[str(reason)] += 1
    if not examples:
        raise QuZOError(f"No row of {table.name} can be used: {count_reasons(skipped)}.")
    for line in losses(skipped, 0, "No answer"):
        console.say(line)
    return examples
