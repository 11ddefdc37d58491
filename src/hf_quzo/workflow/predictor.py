"""`Predictor`: a tuned model that is loaded once and then asked many times."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Task, TaskOptions, UnusableRow, load_task
from hf_quzo.tasks.cells import Row, listed
from hf_quzo.tasks.chat_forms import is_conversation
from hf_quzo.tasks.conversations import Malformed
from hf_quzo.tasks.task import malformed
from hf_quzo.workflow.files.data import adjusted, count_reasons
from hf_quzo.workflow.files.opening import (
    DEFAULT_BATCH_SIZE,
    choose_batch_size,
    model_name,
    open_model,
    open_tokenizer,
    saved_task,
)
from hf_quzo.workflow.reports.preview import losses


@dataclass
class Answers:
    found: dict[int, tuple[Any, float | None]] = field(default_factory=dict)  # with its confidence, by row
    skipped: Counter[str] = field(default_factory=Counter)  # rows that can have none, by reason
    truncated: int = 0


class Predictor:
    """Answers as `quzo predict` does, in the labels of the data that the model was tuned on.

    Args:
        model: A loaded model.
        tokenizer: Its tokenizer.
        task: How it is prompted.
        batch_size: Rows at a time.

    Example:
        ```python
        predictor = Predictor.from_pretrained("out")
        predictor("I was charged twice.")  # 'billing'
        predictor([{"message": "Where is my parcel?"}, "I forgot my password."])  # ['shipping', 'account']
        ```
    """

    def __init__(self, model: Any, tokenizer: Any, task: Task, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
        from hf_quzo.tasks.scorers import scorer_for

        self.model = model
        self.task = task
        self.batch_size = batch_size
        self.scorer = scorer_for(task, tokenizer, model.config)

    @classmethod
    def from_pretrained(
        cls, model: str | Path, *, task: Task | None = None, batch_size: int | None = None, **loading: Any
    ) -> "Predictor":
        """Open a folder, a Hub id or a GGUF file from `quzo train`.

        Args:
            model: Its name or path.
            task: How to prompt it. Unset, the task that was saved with it.
            batch_size: Rows at a time. Unset, as in training.
            loading: Arguments for `load_model`.
        """
        name = model_name(model)
        task = task or task_for(name)
        batch_size = choose_batch_size(name, batch_size)
        return cls(open_model(name, **loading), open_tokenizer(name), task, batch_size)

    def predict(self, inputs: str | Row | Iterable[str | Row]) -> Any:
        """The answer to a text, a row or a conversation, or a list of answers to a list of those.

        In a list, an item without any text gets None. So does one that is too long, with a warning.
        """
        inputs = inputs.to_dict("records") if hasattr(inputs, "iloc") else inputs  # type: ignore[attr-defined]
        is_one = isinstance(inputs, str | Mapping) or is_conversation(inputs)
        rows = [self._as_row(item) for item in ([inputs] if is_one else inputs)]
        answers = self.answer(rows)
        if rows and not answers.found:
            reads = listed(self.task.input_columns)
            raise QuZOError(f"No input can be used: {count_reasons(answers.skipped)}. The model reads {reads}.")
        for line in losses(answers.skipped - Counter({"no text": len(rows)}), answers.truncated, "No answer"):
            warnings.warn(" ".join(line.split()), stacklevel=2)
        labels = [answers.found.get(index, (None,))[0] for index in range(len(rows))]
        return labels[0] if is_one else labels

    __call__ = predict

    def answer(
        self,
        rows: Sequence[Row],
        advance: Callable[[int], Any] | None = None,
        place: Callable[[int], str] = "Row {}".format,
    ) -> Answers:
        """With confidences, and an account of the rows. `advance` is told how many each batch finished."""
        encoded = {}
        answers = Answers()
        for index, row in enumerate(rows):
            try:
                encoded[index] = self.scorer.encode(self.task.example(row, labelled=False))
            except UnusableRow as reason:
                answers.skipped[str(reason)] += 1
            except Malformed as fault:
                raise malformed(place(index + 1), fault) from None
        answers.truncated = sum(row.context.is_truncated for row in encoded.values())
        predictions = self.scorer.predict(self.model, list(encoded.values()), self.batch_size, advance)
        for index, prediction in zip(encoded, predictions, strict=True):
            confidence = None if prediction.confidence is None else round(prediction.confidence, 4)
            answers.found[index] = (self.task.label(rows[index], prediction.answer), confidence)
        return answers

    def _as_row(self, item: Any) -> Row:
        if isinstance(item, Mapping):
            return item
        first, *others = self.task.input_columns
        if others and not getattr(self.task, "chat", False):
            raise QuZOError(f"The model reads the columns {listed(self.task.input_columns)}. Give a row, as a dict.")
        return {first: item}


def task_for(model: str, task_file: str | Path | None = None, **limits: int | None) -> Task:
    task = load_task(task_file) if task_file else saved_task(model)
    if task is None:
        raise QuZOError(f"{model} was not saved with a task. Give a folder from `quzo train`, or add --task_file.")
    return adjusted(task, TaskOptions(**limits))  # type: ignore[arg-type]
