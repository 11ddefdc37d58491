"""One run on a public data set: tune by some method, and score.

A rival must read the very tokens that we do and be scored by the same code, so both go through `quzo train`'s `Job`.
"""

import random
from collections.abc import Callable
from functools import partial
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import TrainerCallback, set_seed

from benchmarks.public_data import options_of, rows_of
from benchmarks.rivals import BATCH, RIVALS, Step, lower_states_for, schedule
from benchmarks.runner import SMALL, Result, clock
from hf_quzo.modeling.log_probs import logits_at
from hf_quzo.modeling.lower_states import LowerStates
from hf_quzo.tasks import TaskOptions
from hf_quzo.tasks.scorers.scorer import Encoded, on_device, scored_tokens
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import prepare_training
from hf_quzo.workflow.run.held_out import score_model
from hf_quzo.workflow.run.job import Job

LONGEST_ROW = {"squad": 160, "alpaca": 192}  # in tokens; longer training rows are left out
LONG_PLAN = 100
PLANNED_AFTER = 0.35  # of a run's time. Its rate starts to fall at half of its steps.


class AfterEachStep(TrainerCallback):
    """Calls `act(step, model)`, and stops the run after the step `last`."""

    def __init__(self, act: Callable[[int, Any], None], last: int | None = None) -> None:
        self.act = act
        self.last = last

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.act(state.global_step, kwargs["model"])
        if state.global_step == self.last:
            control.should_training_stop = True


class WithinTime(TrainerCallback):
    """Shortens a run to the steps that fit in `seconds`, at the pace of the later half of its first ones."""

    def __init__(self, trainer: Any, start: float, seconds: float) -> None:
        self.trainer = trainer
        self.start = start
        self.seconds = seconds
        self.marks: list[float] = []
        self.is_planned = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(clock() - self.start)
        if self.is_planned or len(self.marks) < 2 or self.marks[-1] < PLANNED_AFTER * self.seconds:
            return
        self.is_planned = True
        timed = len(self.marks) // 2
        pace = (self.marks[-1] - self.marks[-1 - timed]) / timed
        fitting = state.global_step + max(1, int((self.seconds - self.marks[-1]) / pace))
        self.trainer.shorten(min(fitting, state.max_steps))


def job_for(task: str, model: str, shots: int | None = None, seed: int = 0, **settings: Any) -> Job:
    options = TaskOptions(**options_of(task, model))
    data = prepare_training(rows_of(task, "train"), rows_of(task, "validation"), options, None, shots, seed)
    # The epoch makes sure that every row is encoded. Each run then takes its own number of steps.
    job = Job.prepare(model, data, settings | {"seed": seed, "save_strategy": "no", "num_train_epochs": 1}, None)
    if task in LONGEST_ROW:
        job.train_rows = [row for row in job.train_rows if row.length <= LONGEST_ROW[task]]
    return job


def hold_out(job: Job, rows: int) -> None:
    """Score on some of the training rows, in place of the validation rows."""
    shuffled = random.Random(0).sample(job.train_rows, len(job.train_rows))
    job.held_out_rows = shuffled[:rows]
    job.train_rows = shuffled[rows:]


def score(job: Job, model: Any, rows: int | None = None) -> Result:
    held_out = job.held_out_rows[:rows]
    task = job.data.task
    if task.kind == "generation" and "question" not in task.template:  # SQuAD's match forgives articles and case
        return _score_without_writing(job, model.eval(), held_out)
    metrics = score_model(model, task, job.scorer, held_out, BATCH, Console(quiet=True), "").metrics
    if "per_class" in metrics:
        metrics["balanced_accuracy"] = fmean(own["recall"] for own in metrics["per_class"].values() if own["rows"])
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


@torch.no_grad()
def _score_without_writing(job: Job, model: Any, rows: list[Encoded]) -> Result:
    """Greedy decoding is exactly right where each token of the answer is the likeliest."""
    losses = []
    wrong = 0
    by_length = sorted(rows, key=lambda row: row.length)
    for start in range(0, len(rows), 8):
        batch = on_device(job.scorer.collate(by_length[start : start + 8]), model)
        logits = logits_at(model, *scored_tokens(batch))
        losses += torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="none").tolist()
        wrong += len(batch["rows"][logits.argmax(1) != batch["targets"]].unique())
    return {"loss": fmean(losses), "exact_match": 1 - wrong / len(rows), "rows": len(rows)}


def untuned(task: str, model: str = SMALL, rows: int | None = None, **job_options: Any) -> Result:
    job = job_for(task, model, **job_options)
    return score(job, job.load(), rows)


def tune(
    task: str, steps: int, model: str = SMALL, rows: int | None = None, seconds: float | None = None, **job_options: Any
) -> Result:
    """By hf_quzo, for `steps` or as many as fit in `seconds`. The last step's model is saved, read back and scored."""
    job = job_for(task, model, **job_options)
    with TemporaryDirectory() as folder:
        trainer = job.trainer(job.load(), job.config(folder, max_steps=steps), [])
        trainer.take_baselines()
        start = clock()
        if seconds:
            trainer.add_callback(WithinTime(trainer, start, seconds))
        trainer.train()
        taken = {"steps": trainer.state.global_step, "seconds": clock() - start}
        trainer.save_model()
        return taken | score(job, job.load(folder), rows)


def tune_rival(
    task: str,
    weights: str,
    steps: int = 0,
    seconds: float | None = None,
    method: str = "lora",
    model: str = SMALL,
    rows: int | None = None,
    held_out: int | None = None,
    seed: int = 0,
    **settings: Any,
) -> Result:
    """With `held_out`, so many training rows are held out and scored, and the validation rows are not looked at."""
    set_seed(seed)
    job = job_for(task, model, seed=seed)
    if held_out:
        hold_out(job, held_out)
    tuned, step = RIVALS[method](model, weights, **settings)
    job.train_rows = job.scorer.with_baselines(tuned, job.train_rows, BATCH)
    start = clock()
    done = 0
    plan: Any = schedule(job.train_rows, steps, seconds)
    lower_states = LowerStates(tuned)
    if steps * BATCH > len(job.train_rows):
        plan = list(plan)
        lower_states = lower_states_for(tuned, (job.scorer.collate(batch) for batch, _ in plan))
    for batch, share in plan:
        with lower_states.recalling(job.scorer.collate(batch)):
            take_step(job, tuned, step, batch, share)
        done += 1
    return {"steps": done, "seconds": clock() - start, **score(job, tuned, rows)}


def take_step(job: Job, model: Any, step: Step, rows: list[Encoded], share: float) -> None:
    step(partial(job.scorer.loss, model, on_device(job.scorer.collate(rows), model)), share)
