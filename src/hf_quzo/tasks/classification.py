"""Classification: every row has the same candidates, one word or phrase for each label."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_text, label_key, listed, lookup
from hf_quzo.tasks.task import Example, Task, UnusableRow

Label = str | int | float | bool

MAX_CLASSES = 1_000
UNKNOWN_LABEL = "unknown label"

_UNLABELLED = "-1"  # as `datasets` writes it
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


@dataclass(frozen=True, kw_only=True)
class Classification(Task):
    kind = "classification"

    labels: tuple[Label, ...]
    label_words: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.labels) < 2:
            raise QuZOError(
                f"Classification needs two labels or more, but the column {self.label_column!r} has "
                f"{listed(self.labels) or 'none'}. Add rows, or choose another --label_column."
            )
        if len(self.label_words) != len(self.labels):
            raise QuZOError(
                f"There are {len(self.label_words)} label words for {len(self.labels)} labels. "
                f"Give one for each, in this order: {listed(self.labels, 60)}."
            )
        if not all(self.label_words) or len(set(self.label_words)) < len(self.label_words):
            raise QuZOError(f"Each label needs a word of its own, but the words are {listed(self.label_words)}.")

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        prompt = self._prompt(row)
        if not labelled:
            return Example(prompt, self.label_words)
        key = label_key(lookup(row, self.label_column))
        if key not in self._indices:
            raise UnusableRow("no label") if key in ("", _UNLABELLED) else UnusableRow(UNKNOWN_LABEL, key[:40])
        return Example(prompt, self.label_words, self._indices[key])

    def label(self, row: Row, prediction: int) -> Label:
        return self.labels[prediction]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self.labels)}


def sorted_labels(values: Iterable[Any]) -> tuple[Label, ...]:
    """Each label once, in its commonest spelling. Numbers sort by value, and anything else as text."""
    spellings: defaultdict[str, Counter[Label]] = defaultdict(Counter)
    for value in values:
        if key := label_key(value):
            spellings[key][_as_label(value)] += 1
    labels = [counts.most_common(1)[0][0] for counts in spellings.values()]
    if all(_NUMBER.fullmatch(str(label)) for label in labels):
        return tuple(sorted(labels, key=lambda label: (float(label), str(label))))
    return tuple(sorted(labels, key=str))


def default_words(names: Iterable[Label]) -> tuple[str, ...]:
    """The labels' own names, with spaces for underscores unless that makes two the same."""
    typed = tuple(map(str, names))
    spaced = tuple(name.replace("_", " ").strip() or name for name in typed)
    return spaced if len(set(spaced)) == len(typed) else typed


def _as_label(value: Any) -> Label:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float) else " ".join(as_text(value).split())
