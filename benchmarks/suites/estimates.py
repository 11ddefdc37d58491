"""What `quzo estimate` predicts for each kind of task, beside what `quzo train` then takes."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.public_data import options_of, rows_of
from benchmarks.runner import SMALL, Result, Runner
from benchmarks.tables import Cells, mebibytes

STEPS = 20
HELD_OUT = 16
ROWS = {
    "one label (TREC)": "trec",
    "multiple choice (ARC-Easy)": "arc_easy",
    "generation (e2e)": "e2e",
    "regression": "regression",
    "several labels": "multi_label",
    "preferences": "preference",
    "plain text": "text",
}


def measure(runner: Runner, task: str) -> Cells:
    run = runner.run(compare, task=task)
    said = run["estimate"]
    taken = run["train"]
    yield "peak MiB", mebibytes(taken["peak_memory_bytes"])
    yield "estimate over that peak", f"{said['peak_memory_bytes'] / taken['peak_memory_bytes']:.2f}"
    yield "seconds", f"{taken['train_seconds']:.0f}"
    yield "estimate over that time", f"{said['train_seconds'] / taken['train_seconds']:.2f}"


def compare(task: str, model: str = SMALL) -> Result:
    """Each command has a process of its own, since the estimate counts what its process has imported."""
    flags = {"model": model, "data": "train.json", "eval_data": "validation.json", "max_steps": STEPS}
    quzo = [sys.executable, "-m", "hf_quzo.cli"]
    with TemporaryDirectory() as folder:
        Path(folder, "train.json").write_text(json.dumps(rows_of(task, "train")))
        Path(folder, "validation.json").write_text(json.dumps(rows_of(task, "validation")[:HELD_OUT]))
        Path(folder, "run.yaml").write_text(yaml.safe_dump(flags | options_of(task)))
        subprocess.run([*quzo, "estimate", "--config", "run.yaml", "--output", "estimate.json"], check=True, cwd=folder)
        subprocess.run(
            [*quzo, "train", "--config", "run.yaml", "--output_dir", "out", "--quiet"], check=True, cwd=folder
        )
        return {
            "estimate": json.loads(Path(folder, "estimate.json").read_text()),
            "train": json.loads(Path(folder, "out/results.json").read_text()),
        }
