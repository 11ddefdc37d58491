"""One benchmark run: tune a model on a data set by some method, and score it on the validation rows."""

import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from harness import HERE, SMALL, Result
from rivals import RIVALS, Stepper
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

from hf_quzo import QuZOConfig, QuZOTrainer, load_model
from hf_quzo.tasks import TaskOptions, read_table
from hf_quzo.tasks.scorers.scorer import on_device
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import prepare_training
from hf_quzo.workflow.job import Job
from hf_quzo.workflow.scoring import score_model

BATCH = 16
LONGEST_ROW = {"squad": 160, "alpaca": 192}  # in tokens; longer rows are left out


def recipe(task: str, model: str = SMALL) -> dict[str, Any]:
    path = HERE.parent / "examples/recipes" / f"{task}{'_masked' * ('roberta' in model)}.yaml"
    return yaml.load(path.read_text(), Loader=yaml.BaseLoader) if path.exists() else {}


def job_for(task: str, model: str, shots: int | None = None, **settings: Any) -> Job:
    options, peft = TaskOptions(**recipe(task, model)), settings.pop("peft", None)
    data = prepare_training(Path(os.environ["QUZO_DATA"], task), None, options, None, shots, settings.get("seed", 0))
    job = Job.prepare(model, data, settings, peft)
    for rows in (job.train_rows, job.held_out_rows) if task in LONGEST_ROW else ():
        rows[:] = [row for row in rows if len(row.context.before) + len(row.answers[0]) <= LONGEST_ROW[task]]
    return job


def scores(job: Job, model: Any, rows: int | None = None) -> Result:
    held_out = job.held_out_rows[:rows]
    if "instruction" in job.data.task.template:  # long answers are judged by their loss, so nothing is generated
        job.scorer._generate = lambda _, batch: ["-"] * len(batch)  # type: ignore[attr-defined]
    metrics = score_model(model, job.data.task, job.scorer, held_out, BATCH, Console(quiet=True), "").metrics
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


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
    **settings: Any,
) -> Result:
    """`method` is an estimator, a rival or "untuned". A rival given `seconds` takes as many steps as fit."""
    set_seed(seed)
    job = job_for(task, model, shots, weights=weights, seed=seed, **settings)
    if method in RIVALS:
        tuned, step = RIVALS[method](model, weights, device)
        batches = lambda rows: on_device(job.scorer.collate(rows), tuned)  # noqa: E731
        steps, spent = take_steps(
            step, job.train_rows, lambda m, rows: job.scorer.loss(m, batches(rows)), steps, seconds
        )
    elif method == "untuned":
        tuned, spent = job.load(), 0.0
    else:
        with tempfile.TemporaryDirectory() as folder:
            trainer = job.trainer(
                job.load(), job.config(folder, estimator=method, max_steps=steps, save_strategy="no"), []
            )
            trainer.train()
            trainer.save_model()
            tuned, spent = load_model(folder).to(device), trainer.train_seconds
    others = {other: scores(job_for(other, model), tuned, rows)["accuracy"] for other in also}
    return {"steps": steps, "seconds": spent, **scores(job, tuned, rows), **others}


def take_steps(
    step: Stepper, rows: list[Any], loss: Any, steps: int, seconds: float | None = None
) -> tuple[int, float]:
    """With QuZOTrainer's schedule: constant, and then falling to 0 over the second half."""
    queue, done, start = list[Any](), 0, time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds if seconds else done / steps) < 1:
        queue = queue if len(queue) >= BATCH else random.sample(rows, len(rows))
        batch, queue, done = queue[:BATCH], queue[BATCH:], done + 1
        step(lambda model, batch=batch: loss(model, batch), min(1, 2 * (1 - progress)))  # type: ignore[misc]
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return done, time.perf_counter() - start


def tune_new_head(device: str, model: str, method: str, steps: int, weights: str = "int8", seed: int = 0) -> Result:
    """TREC through AutoModelForSequenceClassification and the plain trainer."""
    set_seed(seed)
    tokenizer, head = (
        AutoTokenizer.from_pretrained(model),
        {"auto_class": AutoModelForSequenceClassification, "num_labels": 6},
    )
    tables = (read_table(Path(os.environ["QUZO_DATA"], "trec", f"{split}.jsonl")) for split in ("train", "validation"))
    train, held_out = ([{**tokenizer(r["text"]), "labels": r["coarse_label"]} for r in table.rows] for table in tables)

    def outputs(tuned: Any, rows: list[Any]) -> Any:
        return tuned(**tokenizer.pad(rows, return_tensors="pt").to(device))

    if method == "lora":
        tuned, step = RIVALS[method](model, weights, device, **head)
        _, spent = take_steps(step, train, lambda tuned, rows: outputs(tuned, rows).loss, steps)
    else:
        with tempfile.TemporaryDirectory() as folder:
            args = QuZOConfig(folder, max_steps=steps, seed=seed, save_strategy="no", disable_tqdm=True)
            trainer = QuZOTrainer(
                load_model(model, weights, **head), args, train_dataset=train, processing_class=tokenizer
            )
            trainer.train()
        tuned, spent = trainer.model, trainer.train_seconds
    with torch.no_grad():
        guesses = outputs(tuned.eval(), held_out).logits.argmax(1).tolist()
    right = sum(guess == row["labels"] for guess, row in zip(guesses, held_out, strict=True))
    return {"steps": steps, "seconds": spent, "accuracy": right / len(held_out), "rows": len(held_out)}
