"""How long a run will take on this machine: from one short pass, or more closely from a few real steps."""

import bisect
import gc
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from transformers import TrainerCallback

from hf_quzo.modeling.log_probs import hidden_and_head
from hf_quzo.workflow.run.job import Job
from hf_quzo.workflow.run.work import Work

_ROW_TOKENS = 32
_TIMED_ROWS = (8, 16)
_LONG_ENOUGH = 0.2  # seconds
_REPORTING = 3.0  # seconds for the metrics' libraries and the plot, whatever the model
_TRIAL_STEPS = 6
# What makes a trial leave no trace, whatever the real run does.
_TRIAL = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "report_to": "none",
    "anchor_weight": 0,  # writing anchors would take longer than the trial
    "gradient_accumulation_steps": 1,
}


@dataclass(frozen=True)
class Forecast:
    """A job's work, and the seconds that a unit of it takes in a step and outside one."""

    work: Work
    step_pace: float
    pace: float

    @classmethod
    def from_a_pass(cls, job: Job, model: Any) -> "Forecast":
        pace = _seconds_a_token(model)
        return cls(Work(job, is_held=job.is_held(model)), pace, pace)

    @classmethod
    def from_a_trial(cls, job: Job, patience: float) -> "Forecast":
        """On a model of its own, for about `patience` seconds. Where rows are long, its steps have fewer of them."""
        model = job.load(calibrated=False)
        rough = cls.from_a_pass(job, model)
        rows = job.rows_per_step
        if job.takes_parts:
            fitting = rows * patience / (_TRIAL_STEPS / 2 * rough.pace * rough.work.of_step(0))
            rows = min(max(int(fitting), 1), rows)
        stopwatch = _Stopwatch(patience)
        with tempfile.TemporaryDirectory() as folder:
            steps = max(job.planned_steps(), 2 * _TRIAL_STEPS)
            config = job.config(folder, max_steps=steps, per_device_train_batch_size=rows, **_TRIAL)
            job.trainer(model, config, [stopwatch]).train()
        del model
        gc.collect()
        tried = Work(job, is_held=False, rows_per_step=rows)
        paces = [(end - start) / tried.of_step(index) for index, (start, end) in enumerate(pairwise(stopwatch.marks))]
        return cls(rough.work, median(paces), rough.pace)

    def train_seconds(self, steps: int) -> float:
        return self.step_pace * self.work.of_steps(steps)

    def seconds(self, steps: int) -> float:
        """Of the whole run, once its libraries are loaded."""
        return self.train_seconds(steps) + self.pace * self.work.around(steps) + _REPORTING

    def steps_within(self, seconds: float, most: int) -> int:
        """At least one."""
        return max(bisect.bisect(range(1, most + 1), seconds, key=self.train_seconds), 1)


@torch.no_grad()
def _seconds_a_token(model: Any) -> float:
    _time_pass(model, rows=1)  # which reads the weights in, and chooses the kernels
    for rows in _TIMED_ROWS:
        seconds = _time_pass(model, rows)
        if seconds > _LONG_ENOUGH:
            break
    return seconds / (rows * _ROW_TOKENS)


def _time_pass(model: Any, rows: int) -> float:
    config = model.config.get_text_config()
    length = min(_ROW_TOKENS, getattr(config, "max_position_embeddings", _ROW_TOKENS + 2) - 2)
    ids = torch.arange(rows * length).view(length, rows).T % config.vocab_size
    inputs = {"input_ids": ids, "decoder_input_ids": ids} if model.config.is_encoder_decoder else {"input_ids": ids}
    first = torch.zeros(1, dtype=torch.long)
    start = time.perf_counter()
    hidden_and_head(model.eval(), inputs, first, first)[0].cpu()
    return time.perf_counter() - start


class _Stopwatch(TrainerCallback):
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.marks: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks = self.marks or [time.perf_counter()]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())
        if state.global_step >= _TRIAL_STEPS or self.marks[-1] - self.marks[0] > self.patience:
            control.should_training_stop = True
