"""Runs a model over a run's examples, and keeps the account of those that did not fit."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Corpus, Example, Task, score
from hf_quzo.tasks.metrics import Scores
from hf_quzo.tasks.scorers import Encoded, Scorer
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import Data, count_reasons


def encode_data(data: Data, scorer: Scorer) -> tuple[list[Encoded], list[Encoded]]:
    """The training and held-out rows as tokens. `data` is left with the examples that fit."""
    train, held_out = _encode(data, data.train, scorer, True), _encode(data, data.held_out, scorer, False)
    if not isinstance(data.task, Corpus):  # whose rows are blocks, and of which nothing is dropped
        data.train, data.held_out = [row.example for row in train], [row.example for row in held_out]
    data.notes += scorer.notes()
    return train, held_out


def score_model(
    model: Any, task: Task, scorer: Scorer, rows: list[Encoded], batch_size: int, console: Console, title: str
) -> Scores:
    with console.bar(title, len(rows), "row") as bar:
        predictions = scorer.predict(model, rows, batch_size, bar.update)
    return score(task, [row.example for row in rows], predictions)


def _encode(data: Data, examples: list[Example], scorer: Scorer, training: bool) -> list[Encoded]:
    rows, dropped = scorer.encode_all(examples, training=training)
    if examples and not rows:
        raise QuZOError(f"No row fits the model: {count_reasons(dropped)}.")
    data.dropped += dropped
    data.truncated += sum(row.context.is_truncated for row in rows)
    return rows
