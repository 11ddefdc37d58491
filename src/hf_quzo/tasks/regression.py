"""Regression: the answer is a number."""

from dataclasses import dataclass

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_number, as_text, lookup
from hf_quzo.tasks.task import Example, Task, UnusableRow

MAX_KNOTS = 9


@dataclass(frozen=True, kw_only=True)
class Regression(Task):
    """The model answers with a digit from 1 up. Each stands for a knot, and the prediction is their expected value."""

    kind = "regression"

    knots: tuple[float, ...]  # quantiles of the training targets

    def __post_init__(self) -> None:
        if not 2 <= len(self.knots) <= MAX_KNOTS:
            raise QuZOError(f"Regression needs different numbers in {self.label_column!r}. Check --label_column.")

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        if not labelled:
            return Example(self._prompt(row))
        cell = lookup(row, self.label_column)
        if (target := as_number(cell)) is None:
            raise UnusableRow("a target that is no number" if as_text(cell) else "no label")
        return Example(self._prompt(row), references=(as_text(cell),), target=target)

    def label(self, row: Row, prediction: float) -> float:
        return float(f"{prediction:.6g}")


def knots_for(targets: list[float]) -> tuple[float, ...]:
    ordered = sorted(targets)
    if len(set(ordered)) <= MAX_KNOTS:
        return tuple(dict.fromkeys(ordered))
    return tuple(dict.fromkeys(ordered[(len(ordered) - 1) * step // (MAX_KNOTS - 1)] for step in range(MAX_KNOTS)))
