"""Halves a run whose held-out rows have stopped improving.

The rate holds for half of a run and then decays. So a run that is halved at its first quarter is the very run that
would have been planned at that length, and it still gains what the decay brings.
"""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from hf_quzo.tasks.metrics import LOWER_IS_BETTER
from hf_quzo.workflow.run.job import Job
from hf_quzo.workflow.run.standings import Standing, Standings

FEWEST_ROWS = 100
_FEWEST_STEPS = 80
_SMALL_GAIN = 0.02  # two points of a share, or that part of a loss
_SCHEDULE_SETTINGS = {"max_steps", "num_train_epochs", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"}


def may_end_early(job: Job, steps: int) -> bool:
    """A length or a schedule that the user chose is kept."""
    is_ours = not job.settings.keys() & _SCHEDULE_SETTINGS
    return is_ours and len(job.held_out_rows) >= FEWEST_ROWS and steps >= _FEWEST_STEPS


def has_levelled_off(earlier: Standing, later: Standing) -> bool:
    """Nothing was gained, and the rows are enough to rule out that chance hides more than a small gain."""
    scores = earlier.scores
    small = _SMALL_GAIN * (scores.metrics[scores.main] if scores.main in LOWER_IS_BETTER else 1)
    gain = later.gain_over(earlier)
    return gain <= 0 and gain + later.margin_against(earlier) < small


class EarlyEnd(TrainerCallback):
    """Compares the model after a quarter of the planned steps with that after an eighth."""

    def __init__(self, standings: Standings, planned: int, shorten: Callable[[int], None]) -> None:
        self.standings = standings
        self.first = planned // 8
        self.second = planned // 4
        self.shorten = shorten

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step not in (self.first, self.second):
            return
        standing = self.standings.at(state.global_step, kwargs["model"])
        earlier = self.standings.recorded(self.first)
        if state.global_step == self.second and earlier and has_levelled_off(earlier, standing):
            self.shorten(2 * self.second)
