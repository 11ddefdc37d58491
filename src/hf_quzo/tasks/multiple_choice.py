"""Multiple choice: each row brings its own candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_nested, as_text, label_key, listed, lookup
from hf_quzo.tasks.task import Example, Task, UnusableRow

# The ways in which a row can name its right option. Inference takes the earliest of those that fit best.
ANSWER_FORMATS = ("key", "letter", "index", "number", "text")


@dataclass(frozen=True)
class Option:
    text: str
    key: Any  # the row's own name for it, or its column
    position: int  # counting empty options too, as the answers do

    def name(self, answer_format: str) -> Any:
        letter = chr(ord("A") + self.position)
        names = (self.key, letter, self.position, self.position + 1, self.text)
        return names[ANSWER_FORMATS.index(answer_format)]


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(Task):
    kind = "multiple_choice"

    choice_columns: tuple[str, ...]  # one column that lists the options, or one column for each
    answer_format: str

    def __post_init__(self) -> None:
        if self.answer_format not in ANSWER_FORMATS:
            raise QuZOError(f"answer_format must be one of {listed(ANSWER_FORMATS)}, not {self.answer_format!r}.")

    @property
    def input_columns(self) -> list[str]:
        return list(dict.fromkeys([*super().input_columns, *self.choice_columns]))

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        prompt = self._prompt(row)
        options = read_options(row, self.choice_columns)
        if len(options) < 2:
            raise UnusableRow("fewer than two options")
        texts = tuple(option.text for option in options)
        if not labelled:
            return Example(prompt, texts)
        answer = lookup(row, self.label_column)
        gold = find_answer(options, answer, self.answer_format)
        if gold is None:
            raise UnusableRow("an answer that names no option" if as_text(answer) else "no label")
        return Example(prompt, texts, gold)

    def label(self, row: Row, prediction: int) -> Any:
        return read_options(row, self.choice_columns)[prediction].name(self.answer_format)


def read_options(row: Row, columns: Sequence[str]) -> list[Option]:
    """The row's options that are not empty."""
    if len(columns) > 1:
        pairs = [(column, lookup(row, column)) for column in columns]
    else:
        pairs = _keyed_options(as_nested(lookup(row, columns[0])))
    return [Option(text, key, position) for position, (key, value) in enumerate(pairs) if (text := as_text(value))]


def find_answer(options: list[Option], answer: Any, answer_format: str) -> int | None:
    key = label_key(answer)
    return next((i for i, option in enumerate(options) if key and label_key(option.name(answer_format)) == key), None)


def _keyed_options(cell: Any) -> list[tuple[Any, Any]]:
    if isinstance(cell, Mapping) and isinstance(cell.get("text"), list):  # {"label": [...], "text": [...]}
        return list(zip(cell.get("label") or [None] * len(cell["text"]), cell["text"], strict=False))
    if isinstance(cell, Mapping):  # {"A": "...", "B": "..."}
        return list(cell.items())
    items = cell if isinstance(cell, list | tuple) else []
    return [_keyed_option(item) for item in items]


def _keyed_option(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        return item.get("label", item.get("key")), item.get("text", item.get("value"))
    return None, item
