"""What every task has in common: it turns rows into examples, as text, with no model in sight."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row
from hf_quzo.tasks.conversations import Conversation, Malformed
from hf_quzo.tasks.template import Prompt, parse, render


@dataclass(frozen=True)
class Example:
    """A row as a model meets it. Without a known answer, `gold` is None and `references` is empty."""

    prompt: Prompt
    candidates: tuple[str, ...] = ()  # the answers to choose among
    gold: int | None = None  # the index of the right candidate
    references: tuple[str, ...] = ()  # for generation, the right answers; the first is trained on
    is_span: bool = field(default=False, repr=False)  # an answer as SQuAD has them, which is scored as SQuAD does
    chat: Conversation | None = field(default=None, repr=False, hash=False)  # with its last reply, if that is known
    target: Any = field(default=None, repr=False)  # a number, the labels that apply, or the rejected reply's example

    @property
    def answer(self) -> str:
        return self.candidates[self.gold] if self.gold is not None else next(iter(self.references), "")


class UnusableRow(Exception):
    """A row makes no example. The message is the reason under which it is counted.

    Args:
        reason: What the row has or lacks, in our own words.
        detail: What the user's data or template says, which is shown but never stored.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail!r}" if detail else reason)


def without_detail(message: str) -> str:
    """The reason alone, from the message of an `UnusableRow`."""
    return re.split(r": ['\"]", message)[0]


def too_long(limit: int) -> UnusableRow:
    return UnusableRow(f"more than {limit:,} tokens that cannot be cut (--max_length)")


def malformed(place: str, fault: Malformed) -> QuZOError:
    return QuZOError(f"{place}: the conversation is malformed: {fault}. Correct it, or remove the row.")


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    kind: ClassVar[str]

    template: str
    label_column: str
    max_length: int | None = None  # tokens of prompt and answer together; None for the model's context

    @property
    def input_columns(self) -> list[str]:
        """The columns that a row needs for a prediction."""
        return list(dict.fromkeys(parse(self.template)[1]))

    @property
    def as_saved(self) -> "Task":
        """The task that goes with a model which was tuned on this one."""
        return self

    @abstractmethod
    def example(self, row: Row, *, labelled: bool = True) -> Example:
        """Raises UnusableRow. With `labelled=False`, the row's answer is not looked at."""

    def examples(
        self, rows: Iterable[Row], place: Callable[[int], str] = "Row {}".format
    ) -> tuple[list[Example], Counter[str]]:
        """The labelled examples, and how many rows were dropped for each reason. `place` says where row n is."""
        examples: list[Example] = []
        dropped: Counter[str] = Counter()
        for number, row in enumerate(rows, 1):
            try:
                examples.append(self.example(row))
            except UnusableRow as reason:
                dropped[str(reason)] += 1
            except Malformed as fault:
                raise malformed(place(number), fault) from None
        return examples, dropped

    def label(self, row: Row, prediction: Any) -> Any:
        """A prediction (a candidate's index, or generated text) as the data itself would write it."""
        return prediction

    def _prompt(self, row: Row) -> Prompt:
        prompt = render(self.template, row)
        if not any(prompt.values):
            raise UnusableRow("no text")
        return prompt
