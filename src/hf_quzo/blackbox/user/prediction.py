"""`predict`: the same rows again, with the provider's answer under the user's vector. This sends the rows' texts."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.vectors import load_calibrated
from hf_quzo.storage import recover
from hf_quzo.tasks import Example, UnusableRow, load_task
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.preview import losses
from hf_quzo.workflow.run_predict import check_output, rows_to_answer, with_answers

BATCH_SIZE = 32


def predict(
    backend: Backend,
    vector: str | Path,
    data: Source,
    output: str | Path | None = None,
    *,
    encoding: str | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Return the rows with `prediction` and `confidence`.

    Args:
        backend: A `BlackBoxClient` or a `Provider`.
        vector: The folder that `CBPTuner` wrote.
        data: A file, a `Dataset`, a DataFrame or a list of dicts.
        output: A file to write the rows to.
        encoding: Of a text file. Unset, it is detected.
        quiet: Print nothing.

    Example:
        ```python
        predict(client, "vector", [{"message": "Where is my parcel?"}])
        ```
    """
    recover(vector := Path(vector).expanduser())
    console, task = Console(quiet), load_task(Path(vector))
    check_output(output, data, vector)
    table, requests = rows_to_answer(data, task, console, encoding), Requests(backend)
    z, calibration = load_calibrated(vector, requests.info["fingerprint"])
    examples, skipped = list[tuple[int, Example]](), Counter[str]()
    for index, row in enumerate(table.rows):
        try:
            examples.append((index, task.example(row, labelled=False)))
        except UnusableRow as reason:
            skipped[str(reason)] += 1
    for line in losses(skipped, 0, "No answer"):
        console.say(line)
    answers = {}
    with console.bar("Predicting", len(examples), "row") as bar:
        for batch in (dict(examples[start : start + BATCH_SIZE]) for start in range(0, len(examples), BATCH_SIZE)):
            found = requests.scores(z, list(batch.values()))
            for index, scores in zip(batch, calibration(found) if calibration else found, strict=True):
                confidence = float(1 / np.exp(scores - scores.max()).sum())
                answers[index] = (task.label(table.rows[index], int(scores.argmax())), round(confidence, 4))
            bar.update(len(batch))
    return with_answers(table, answers, ["prediction", "confidence"], output, console)
