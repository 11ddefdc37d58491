"""How a model stands in mid-run, by measures that take one pass over a few rows."""

import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from hf_quzo.tasks.intervals import mean_interval
from hf_quzo.tasks.metrics import Scores, compare, gain
from hf_quzo.workflow.files.output import RunFolder
from hf_quzo.workflow.run.forgetting import OrdinaryReplies
from hf_quzo.workflow.run.held_out import evenly_spread
from hf_quzo.workflow.run.job import Job

MOST_ROWS = 200
ORDINARY_PROMPTS = 8  # states are compared prompt by prompt, so a few are enough


@dataclass(frozen=True)
class Standing:
    """A state's held-out scores, and its divergence on each ordinary prompt if those are watched.

    Models that write are scored by their loss here, so both counts are in nats and can be added.
    """

    scores: Scores
    divergences: list[float]

    def gain_over(self, other: "Standing") -> float:
        kept = fmean(other.divergences) - fmean(self.divergences) if self.divergences else 0.0
        return gain(other.scores, self.scores) + kept

    def margin_against(self, other: "Standing") -> float:
        """By how much chance may have moved that gain."""
        intervals = [compare(other.scores, self.scores)["interval"]]
        if self.divergences:
            changes = [own - its for own, its in zip(self.divergences, other.divergences, strict=True)]
            intervals.append(mean_interval(changes))
        if None in intervals:
            return math.inf
        return math.hypot(*((high - low) / 2 for low, high in intervals))

    def clearly_beats(self, other: "Standing") -> bool:
        if not self.divergences:
            return compare(other.scores, self.scores)["verdict"] == "better"
        return self.gain_over(other) > self.margin_against(other)


class Standings:
    """Takes them once for each step, and keeps them in the record of the unfinished run."""

    ordinary: OrdinaryReplies | None = None  # set before training, for a model that is to keep its other skills

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.folder = folder
        self.rows = evenly_spread(job.held_out_rows, MOST_ROWS)
        self._latest: int | None = None

    def recorded(self, step: int | None) -> Standing | None:
        saved = self.folder.record.get(f"standing at {step}")
        return Standing(Scores(**saved["scores"]), saved["divergences"]) if saved else None

    def at(self, step: int, model: Any) -> Standing:
        """`model` is that of the step."""
        if self._latest == step and (standing := self.recorded(step)):
            return standing
        self._latest = step
        job = self.job
        scores = job.scorer.score_quickly(model, job.data.task, self.rows, job.eval_batch_size)
        standing = Standing(scores, self.ordinary.divergences(model, ORDINARY_PROMPTS) if self.ordinary else [])
        self.folder.remember(**{f"standing at {step}": asdict(standing)})
        return standing
