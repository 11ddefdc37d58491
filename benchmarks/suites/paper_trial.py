"""The paper's rule where the papers run it: RoBERTa-large, a prompt, and 16 rows a class of SST-2, for a given time."""

from tempfile import TemporaryDirectory
from typing import Any

from transformers import set_seed

from benchmarks.rivals import RIVALS, schedule
from benchmarks.runner import Result, Runner, clock
from benchmarks.suites.paper_rule import ROWS as PAPER_ROWS
from benchmarks.suites.paper_rule import RULES
from benchmarks.tables import Cells
from benchmarks.tuning import AfterEachStep, job_for, score, take_step

MODEL = "FacebookAI/roberta-large"
SHOTS = 16
SCORED_ROWS = 500
TIMED_STEPS = 4
RULE_RATE = 1e-6  # the authors'
ADAM_RATE = 1e-5  # the usual one for fine-tuning RoBERTa-large
ROWS = {name: row for name, row in PAPER_ROWS.items() if row[0].startswith(("qrge2", "mezo", "straight-through"))}


def measure(runner: Runner, row: tuple[str, str]) -> Cells:
    method, weights = row
    run = runner.run(trial, method=method, weights=weights, seconds=60 * runner.minutes / len(ROWS))
    yield "accuracy", f"{100 * run['before']:.1f} to {100 * run['after']:.1f}"
    yield "steps", f"{run['steps']:,} in {run['seconds']:.0f} s"


def trial(method: str, weights: str, seconds: float, model: str = MODEL) -> Result:
    set_seed(0)
    if method in RIVALS:
        return _rival_trial(method, weights, seconds, model)
    job = job_for("sst2", model, shots=SHOTS, weights=weights)

    def trainer_for(folder: str, steps: int, callbacks: list[Any]) -> Any:
        config = job.config(folder, max_steps=steps, learning_rate=RULE_RATE, estimator=RULES[method](), pending_rank=0)
        return job.trainer(job.load(), config, callbacks)

    marks: list[float] = []
    with TemporaryDirectory() as folder:
        trainer_for(folder, TIMED_STEPS + 1, [AfterEachStep(lambda *_: marks.append(clock()))]).train()
        steps = max(1, int(seconds * TIMED_STEPS / (marks[-1] - marks[0])))
        trainer = trainer_for(folder, steps, [])
        before = score(job, trainer.model, SCORED_ROWS)["accuracy"]
        start = clock()
        trainer.train()
        taken = clock() - start
    after = score(job, trainer.model, SCORED_ROWS)["accuracy"]
    return {"before": before, "after": after, "steps": steps, "seconds": taken}


def _rival_trial(method: str, weights: str, seconds: float, model: str) -> Result:
    job = job_for("sst2", model, shots=SHOTS)
    tuned, step = RIVALS[method](model, weights, ADAM_RATE)
    before = score(job, tuned, SCORED_ROWS)["accuracy"]
    start = clock()
    steps = 0
    for rows, share in schedule(job.train_rows, 0, seconds):
        take_step(job, tuned, step, rows, share)
        steps += 1
    taken = clock() - start
    return {"before": before, "after": score(job, tuned, SCORED_ROWS)["accuracy"], "steps": steps, "seconds": taken}
