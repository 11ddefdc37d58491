"""Several labels: each applies to a row or does not."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, label_key, lookup, split_labels
from hf_quzo.tasks.classification import UNKNOWN_LABEL, Label
from hf_quzo.tasks.task import Example, Task, UnusableRow

MAX_LABELS = 100  # each adds a few tokens to every row


@dataclass(frozen=True, kw_only=True)
class MultiLabel(Task):
    kind = "multi_label"

    labels: tuple[Label, ...]
    label_words: tuple[str, ...]
    separator: str | None = None  # between the labels in a cell; None if a cell is a list
    multi_hot: bool = False  # is a cell a 0 or a 1 for each label, so that labels are positions?

    def __post_init__(self) -> None:
        if not 2 <= len(self.labels) <= MAX_LABELS or len(self.label_words) != len(self.labels):
            raise QuZOError(
                f"The column {self.label_column!r} has {len(self.labels):,} labels, with {len(self.label_words):,} "
                f"words. Several labels a row need from 2 to {MAX_LABELS}, each with a word. Or give --task generation."
            )

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        if not labelled:
            return Example(self._prompt(row))
        cell = lookup(row, self.label_column)
        items = split_labels(cell)
        keys = set(map(label_key, items))
        if self.multi_hot and items:
            if len(items) != len(self.labels) or keys - {"0", "1"}:
                raise UnusableRow(f"labels that are not {len(self.labels)} zeros and ones")
            keys = {str(place) for place, item in enumerate(items) if label_key(item) == "1"}
        if not items and cell not in ([], "[]"):  # an empty cell may just not have been labelled yet
            raise UnusableRow("no label")
        if unknown := keys - self._indices.keys():
            raise UnusableRow(UNKNOWN_LABEL, min(unknown)[:40])
        target = tuple(sorted(map(self._indices.__getitem__, keys)))
        words = json.dumps([self.label_words[index] for index in target], ensure_ascii=False)
        return Example(self._prompt(row), references=(words,), target=target)

    def label(self, row: Row, prediction: tuple[int, ...]) -> Any:
        if self.multi_hot:
            return [int(index in prediction) for index in range(len(self.labels))]
        labels = [self.labels[index] for index in prediction]
        return labels if self.separator is None else self.separator.join(map(str, labels))

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self.labels)}
