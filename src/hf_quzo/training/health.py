"""Notices a run that is going wrong."""

import logging
from dataclasses import dataclass, field
from statistics import median

from hf_quzo.errors import DivergenceError

logger = logging.getLogger(__name__)

NON_FINITE_LIMIT = 10
OPENING_STEPS = 3
WORSE_LIMIT = 25


@dataclass
class Health:
    """Raises `DivergenceError` when the loss stays non-finite, or far above where it began."""

    opening: list[float] = field(default_factory=list)  # the first losses
    non_finite: int = 0  # steps in a row
    worse: int = 0  # steps in a row

    def skip(self, step: int) -> None:
        self.non_finite += 1
        logger.warning("The loss at step %d is not finite, so its update is skipped.", step + 1)
        if self.non_finite >= NON_FINITE_LIMIT:
            raise DivergenceError(
                f"The loss was not finite for {self.non_finite} steps in a row. Check that each batch has labels that "
                "count, use fp32 or bf16 rather than fp16, and leave learning_rate unset."
            )

    def note(self, loss: float, learning_rate: float) -> None:
        self.non_finite = 0
        if len(self.opening) < OPENING_STEPS:
            self.opening.append(loss)
        start = self.opening[0]
        if len(self.opening) >= OPENING_STEPS:
            start = min(median(self.opening), 2 * start)
        # Well above any batch's luck: half as much again, and at least one nat.
        bar = start + max(abs(start) / 2, 1.0)
        self.worse = self.worse + 1 if loss > bar and learning_rate else 0
        if self.worse >= WORSE_LIMIT:
            raise DivergenceError(
                f"Training has diverged: the loss began near {start:.3g} and has been above {bar:.3g} for {self.worse} "
                f"steps. Start again with learning_rate={learning_rate / 4:.2g}, or unset, or with a larger batch."
            )
