"""Finds out whether a run was better before its end, as one that has learnt its rows by heart is."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_quzo.tasks.metrics import Scores, compare, is_worse
from hf_quzo.workflow.job import Job, TaskTrainer
from hf_quzo.workflow.output import RunFolder

PARTS, MOST_ROWS = 4, 200


class BestState(TrainerCallback):
    """Scores the held-out rows after each quarter of the run, once rows repeat, and keeps the best checkpoint."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job, self.folder = job, folder

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        marks = {state.max_steps * part // PARTS for part in range(1, PARTS)}
        if state.global_step in marks and state.epoch >= 1:
            scores, best = self._score(kwargs["model"]), self._best(state)
            if best is None or is_worse(compare(scores, best)):
                state.best_global_step, control.should_save = state.global_step, True
                self.folder.remember(**{f"step {state.global_step}": asdict(scores)})

    def go_back(self, trainer: TaskTrainer) -> int:
        """To that checkpoint, if it beats the end by more than chance. Returns the step that the model is from."""
        state = trainer.state
        if (best := self._best(state)) is None or compare(self._score(trainer.model), best)["verdict"] != "better":
            return state.global_step
        trainer.restore_best()
        return state.best_global_step

    def _best(self, state: Any) -> Scores | None:
        scores = self.folder.record.get(f"step {state.best_global_step}")
        return Scores(**scores) if scores and Path(state.best_model_checkpoint).is_dir() else None

    def _score(self, model: Any) -> Scores:
        job = self.job
        rows = job.held_out_rows[:: math.ceil(len(job.held_out_rows) / MOST_ROWS)]
        return job.scorer.score_quickly(model, job.data.task, rows, job.eval_batch_size)
