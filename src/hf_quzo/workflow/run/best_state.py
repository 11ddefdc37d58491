"""Finds out whether a run was better before its end: one may learn its rows by heart, or lose its other skills."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_quzo.workflow.run.held_out import looks_worth_taking
from hf_quzo.workflow.run.standings import Standing, Standings
from hf_quzo.workflow.run.task_trainer import TaskTrainer


class BestState(TrainerCallback):
    """Scores the model at even intervals of the run, and keeps the best checkpoint."""

    def __init__(self, standings: Standings) -> None:
        self.standings = standings

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_watched = self.standings.ordinary is not None
        parts = looks_worth_taking(len(self.standings.rows), is_watched)
        marks = {state.max_steps * part // parts for part in range(1, parts)}
        can_get_worse = state.epoch >= 1 or is_watched
        if state.global_step not in marks or not can_get_worse:
            return
        standing = self.standings.at(state.global_step, kwargs["model"])
        best = self._best(state)
        if best is None or standing.gain_over(best) > 0:
            state.best_global_step = state.global_step
            control.should_save = True

    def go_back(self, trainer: TaskTrainer) -> int:
        """To that checkpoint, if it beats the end by more than chance. Returns the step that the model is from."""
        state = trainer.state
        best = self._best(state)
        if best is None or not best.clearly_beats(self.standings.at(state.global_step, trainer.model)):
            return state.global_step
        trainer.restore_best()
        return state.best_global_step

    def _best(self, state: Any) -> Standing | None:
        is_saved = state.best_model_checkpoint and Path(state.best_model_checkpoint).is_dir()
        return self.standings.recorded(state.best_global_step) if is_saved else None
