"""Peak memory of whole commands over one batch of real rows, above the same imports."""

import importlib
import json
import os
from pathlib import Path

import psutil
from harness import HERE, Result
from rivals import RIVALS
from tuning import BATCH, job_for, take_steps

from hf_quzo.cli import main
from hf_quzo.workflow.memory import peak_memory_bytes

# What the commands import only when they come to need it.
for name in ("hf_quzo.workflow.stages", "rouge_score.rouge_scorer", "sacrebleu", "scipy.stats", "sklearn.metrics"):
    importlib.import_module(name)
IMPORTS, STEPS = psutil.Process().memory_info().rss, 2


def peak() -> Result:
    return {"peak": peak_memory_bytes() - IMPORTS}


def quzo(*arguments: object) -> Result:
    if status := main([*map(str, arguments), "--quiet"]):
        raise SystemExit(status)
    return peak()


def first_batch(task: str, folder: str) -> Path:
    path = Path(f"{folder}.jsonl")
    path.write_bytes(b"".join(Path(os.environ["QUZO_DATA"], task, "train.jsonl").read_bytes().splitlines(True)[:BATCH]))
    return path


def train(device: str, task: str, model: str, weights: str, folder: str) -> Result:
    """From the float checkpoint: quantizing, scoring, tuning, saving, reloading and the report."""
    rows, recipe = first_batch(task, folder), HERE.parent / f"examples/recipes/{task}.yaml"
    flags = ["--model", model, "--weights", weights, "--data", rows, "--eval_data", rows, "--max_steps", STEPS]
    return quzo("train", *flags, *["--config", recipe] * recipe.exists(), "--output_dir", folder, "--overwrite")


def predict(device: str, task: str, model: str, weights: str, folder: str) -> Result:
    return quzo(
        "predict", "--model", folder, "--data", first_batch(task, folder), "--output", f"{folder}-answers.jsonl"
    )


def lora(device: str, task: str, model: str, weights: str, folder: str) -> Result:
    """Loading the saved codes and the steps alone, with nothing quantized, scored or saved."""
    job = job_for(task, model)
    job.train_rows = job.train_rows[:BATCH]
    take_steps(RIVALS["lora"](folder, weights, device, checkpointing=True)[1], job, STEPS)
    return peak()


def train_trec(device: str, model: str, steps: int, folder: str) -> Result:
    """The whole command on int4, scored on all the validation rows."""
    flags = ["--data", Path(os.environ["QUZO_DATA"], "trec"), "--config", HERE.parent / "examples/recipes/trec.yaml"]
    flags += ["--model", model, "--weights", "int4", "--max_steps", steps, "--output_dir", folder, "--overwrite"]
    return quzo("train", *flags) | json.loads(Path(folder, "results.json").read_text())
