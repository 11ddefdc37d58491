"""Finds out whether a run was better before its end: one may learn its rows by heart, or lose its other skills."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from hf_quzo.tasks.intervals import mean_interval
from hf_quzo.tasks.metrics import Scores, compare, gain
from hf_quzo.workflow.files.output import RunFolder
from hf_quzo.workflow.run.forgetting import OrdinaryReplies
from hf_quzo.workflow.run.job import Job
from hf_quzo.workflow.run.task_trainer import TaskTrainer

PARTS = 4
MOST_ROWS = 200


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

    def clearly_beats(self, other: "Standing") -> bool:
        held_out = compare(other.scores, self.scores)
        if not self.divergences:
            return held_out["verdict"] == "better"
        ordinary = mean_interval([own - its for own, its in zip(self.divergences, other.divergences, strict=True)])
        if held_out["interval"] is None or ordinary is None:
            return False
        margin = math.hypot(*((high - low) / 2 for low, high in (held_out["interval"], ordinary)))
        return self.gain_over(other) > margin


class BestState(TrainerCallback):
    """Scores the model after each quarter of the run, and keeps the best checkpoint."""

    ordinary: OrdinaryReplies | None = None  # set before training, for a model that is to keep its other skills

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.folder = folder

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        marks = {state.max_steps * part // PARTS for part in range(1, PARTS)}
        can_get_worse = state.epoch >= 1 or self.ordinary is not None
        if state.global_step not in marks or not can_get_worse:
            return
        standing = self._standing(kwargs["model"])
        best = self._best(state)
        if best is None or standing.gain_over(best) > 0:
            state.best_global_step = state.global_step
            control.should_save = True
            self.folder.remember(**{f"step {state.global_step}": asdict(standing)})

    def go_back(self, trainer: TaskTrainer) -> int:
        """To that checkpoint, if it beats the end by more than chance. Returns the step that the model is from."""
        state = trainer.state
        best = self._best(state)
        if best is None or not best.clearly_beats(self._standing(trainer.model)):
            return state.global_step
        trainer.restore_best()
        return state.best_global_step

    def _best(self, state: Any) -> Standing | None:
        saved = self.folder.record.get(f"step {state.best_global_step}")
        if not (saved and state.best_model_checkpoint and Path(state.best_model_checkpoint).is_dir()):
            return None
        return Standing(Scores(**saved["scores"]), saved["divergences"])

    def _standing(self, model: Any) -> Standing:
        job = self.job
        rows = job.held_out_rows[:: math.ceil(len(job.held_out_rows) / MOST_ROWS)]
        scores = job.scorer.score_quickly(model, job.data.task, rows, job.eval_batch_size)
        return Standing(scores, self.ordinary.divergences(model) if self.ordinary else [])
