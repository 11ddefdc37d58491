"""One benchmark run: tune a model on a data set by some method, and score it on the validation rows."""

import os
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from ceiling import Ceiling
from derived import DERIVED
from harness import HERE, SMALL, Result
from rivals import FLOAT_TYPES, RIVALS, Stepper
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from hf_quzo import QuZOConfig, QuZOTrainer, load_model
from hf_quzo.estimators import Probe, ProbeConfig
from hf_quzo.modeling.log_probs import logits_at
from hf_quzo.tasks import TaskOptions, read_table
from hf_quzo.tasks.scorers.scorer import Encoded, on_device, scored_tokens
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import prepare_training
from hf_quzo.workflow.held_out import score_model
from hf_quzo.workflow.job import Job

BATCH, WARM_UP_STEPS = 16, 3
BLOCK = {"text": 64}  # tokens
LONGEST_ROW = {"squad": 160, "alpaca": 192}  # in tokens; longer training rows are left out


def recipe(task: str, model: str = SMALL) -> dict[str, Any]:
    path = HERE.parent / "examples/recipes" / f"{task}{'_masked' * ('roberta' in model)}.yaml"
    return yaml.load(path.read_text(), Loader=yaml.BaseLoader) if path.exists() else {}


def job_for(task: str, model: str, shots: int | None = None, **settings: Any) -> Job:
    options, peft = TaskOptions(**recipe(task, model), max_length=BLOCK.get(task)), settings.pop("peft", None)
    sources = (
        map(DERIVED[task], ("train", "validation")) if task in DERIVED else (Path(os.environ["QUZO_DATA"], task), None)
    )
    data = prepare_training(*sources, options, None, shots, settings.get("seed", 0))
    job = Job.prepare(model, data, settings, peft)
    if longest := LONGEST_ROW.get(task):
        job.train_rows = [row for row in job.train_rows if len(row.context.before) + len(row.answers[0]) <= longest]
    return job


def hold_out(job: Job, rows: int | None) -> None:
    """Score on some of the training rows, in place of the validation rows."""
    shuffled = random.Random(0).sample(job.train_rows, len(job.train_rows))
    job.held_out_rows, job.train_rows = shuffled[:rows], shuffled[rows:]


def scores(job: Job, model: Any, rows: list[Encoded]) -> Result:
    if job.data.task.kind == "generation" and "question" not in job.data.task.template:
        return forced_scores(job, model.eval(), rows)
    metrics = score_model(model, job.data.task, job.scorer, rows, BATCH, Console(quiet=True), "").metrics
    if classes := metrics.get("per_class"):
        metrics["balanced_accuracy"] = fmean(own["recall"] for own in classes.values() if own["rows"])
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


@torch.no_grad()
def forced_scores(job: Job, model: Any, rows: list[Encoded]) -> Result:
    """Greedy decoding is exactly right where each token of the answer is the likeliest, so nothing is generated."""
    losses, exact = list[float](), 0
    for part in (rows[start : start + 8] for start in range(0, len(rows), 8)):
        batch = on_device(job.scorer.collate(part), model)
        logits = logits_at(model, *scored_tokens(batch))
        losses += torch.nn.functional.cross_entropy(logits, batch["targets"], reduction="none").tolist()
        exact += len(part) - len(batch["rows"][logits.argmax(1) != batch["targets"]].unique())
    return {"loss": fmean(losses), "exact_match": exact / len(rows), "rows": len(rows)}


def tune(
    device: str,
    task: str,
    method: str,
    steps: int = 0,
    model: str = SMALL,
    weights: str = "int8",
    seed: int = 0,
    shots: int | None = None,
    rows: int | None = None,
    also: tuple[str, ...] = (),
    seconds: float | None = None,
    searching: bool = False,
    rival: dict[str, Any] | None = None,
    probe: dict[str, Any] | None = None,
    **settings: Any,
) -> Result:
    """`method` is an estimator, "untuned", "ceiling", or a rival, which has options and may be given `seconds`.

    `probe` holds the arguments of `ProbeConfig.preset`, to try other settings.

    When `searching`, `rows` of the training rows are held out and scored, and the validation rows are not looked at.
    """
    set_seed(seed)
    job = job_for(task, model, shots, weights="int8" if weights in FLOAT_TYPES else weights, seed=seed, **settings)
    if searching:
        hold_out(job, rows)
    if method in RIVALS:
        tuned, step = RIVALS[method](model, weights, device, **rival or {})
        job.train_rows = job.scorer.with_baselines(tuned, job.train_rows, BATCH)
        steps, spent = take_steps(step, job, steps, seconds)
    elif method == "untuned":
        tuned, spent = job.load(), 0.0
    else:
        with tempfile.TemporaryDirectory() as folder:
            config = job.config(
                folder,
                estimator=Ceiling() if method == "ceiling" else Probe(ProbeConfig.preset(**probe)) if probe else method,
                max_steps=steps,
                save_strategy="no",
            )
            trainer = job.trainer(job.load(), config, [])
            trainer.take_baselines()
            start = clock(device)
            trainer.train()
            spent = clock(device) - start
            trainer.save_model()
            tuned = load_model(folder).to(device)
    jobs = {other: job_for(other, model) for other in also}
    others = {name: scores(other, tuned, other.held_out_rows[:rows])["accuracy"] for name, other in jobs.items()}
    return {"steps": steps, "seconds": spent, **scores(job, tuned, job.held_out_rows[:rows]), **others}


def clock(device: str) -> float:
    """On one CPU thread, the processor's time, which other programs on the machine do not add to."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.process_time() if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter()


def take_steps(step: Stepper, job: Job, steps: int, seconds: float | None = None) -> tuple[int, float]:
    """With QuZOTrainer's schedule, constant and then falling to 0 over the second half, after Adam's warm-up."""
    device = job.config().device.type
    queue, done, start = list[Encoded](), 0, clock(device)
    while (progress := (clock(device) - start) / seconds if seconds else done / steps) < 1:
        queue = queue if len(queue) >= BATCH else random.sample(job.train_rows, len(job.train_rows))
        batch, queue, done = job.scorer.collate(queue[:BATCH]), queue[BATCH:], done + 1
        rate = min(done / WARM_UP_STEPS, 1, 2 * (1 - progress))
        step(lambda model, batch=batch: job.scorer.loss(model, on_device(batch, model)), rate)
    return done, clock(device) - start


def tune_new_head(device: str, model: str, method: str, steps: int, weights: str = "int8", seed: int = 0) -> Result:
    """TREC through AutoModelForSequenceClassification and the plain trainer."""
    set_seed(seed)
    tokenizer, head = (
        AutoTokenizer.from_pretrained(model),
        {"auto_class": AutoModelForSequenceClassification, "num_labels": 6},
    )
    tables = (read_table(Path(os.environ["QUZO_DATA"], "trec", f"{split}.jsonl")) for split in ("train", "validation"))
    train, held_out = ([{**tokenizer(r["text"]), "labels": r["coarse_label"]} for r in table.rows] for table in tables)

    with tempfile.TemporaryDirectory() as folder:
        args = QuZOConfig(folder, estimator=method, max_steps=steps, seed=seed, save_strategy="no", disable_tqdm=True)
        trainer = QuZOTrainer(load_model(model, weights, **head), args, train_dataset=train, processing_class=tokenizer)
        trainer.train()
    with torch.no_grad():
        guesses = trainer.model.eval()(**tokenizer.pad(held_out, return_tensors="pt").to(device)).logits.argmax(1)
    right = sum(guess == row["labels"] for guess, row in zip(guesses.tolist(), held_out, strict=True))
    return {"steps": steps, "seconds": trainer.train_seconds, "accuracy": right / len(held_out), "rows": len(held_out)}
