"""Peak memory of the whole `quzo train`, beside `quzo predict` and checkpointed LoRA, above the same imports."""

import importlib
from pathlib import Path
from typing import Any

import psutil

from benchmarks import rivals
from benchmarks.public_data import options_of, rows_of
from benchmarks.runner import SMALL, Result, Runner
from benchmarks.tables import Cells, mebibytes
from benchmarks.tuning import job_for, take_step
from hf_quzo import workflow
from hf_quzo.workflow.run.memory import peak_memory_bytes

STEPS = 2
# What the commands import only when they come to need it.
LATE_IMPORTS = ("matplotlib.figure", "rouge_score.rouge_scorer", "sacrebleu", "scipy.stats", "sklearn.metrics")
CASES = {
    "RTE, SmolLM2-360M-Instruct, int4": {
        "task": "rte",
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "weights": "int4",
    },
    "e2e (generation), int8": {"task": "e2e", "model": SMALL, "weights": "int8"},
    "SST-2, SmolLM2-1.7B, int4": {"task": "sst2", "model": "HuggingFaceTB/SmolLM2-1.7B", "weights": "int4"},
}
# What the `quzo` command sets for itself. LoRA gets it too.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "2097152", "MALLOC_TRIM_THRESHOLD_": "33554432", "THP_MEM_ALLOC_ENABLE": "1"}
ROWS = {name: (case, ALLOCATOR) for name, case in CASES.items()}
ROWS |= {f"{name}, glibc's default": (case, {}) for name, case in CASES.items()}


def measure(runner: Runner, row: tuple[dict[str, str], dict[str, str]]) -> Cells:
    case, environment = row
    call = case | {"folder": runner.path("memory", case["task"]), "environment": environment}
    ours = runner.run(peak_of, command="train", **call)["peak"]
    yield "`quzo train`", mebibytes(ours)
    for column, command in {"`quzo predict`": "predict", "LoRA": "lora", "`backprop`": "backprop"}.items():
        other = runner.run(peak_of, command=command, **call)["peak"]
        yield column, mebibytes(other)
        if command != "backprop":
            yield f"train over {column}", f"{ours / other:.2f}"


def peak_of(command: str, task: str, model: str, weights: str, folder: str) -> Result:
    """Over one batch of real rows. "train" fills the folder that "predict" and "lora" read."""
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    rows = rows_of(task, "train")[: rivals.BATCH]
    options: dict[str, Any] = {"eval_data": rows, "weights": weights, "max_steps": STEPS, **options_of(task)}
    imports = psutil.Process().memory_info().rss
    if command == "train":
        workflow.train(model, rows, folder, overwrite=True, quiet=True, **options)
    elif command == "backprop":
        workflow.train(
            model, rows, Path(f"{folder}-backprop"), overwrite=True, quiet=True, estimator=command, **options
        )
    elif command == "predict":
        workflow.predict(folder, rows, quiet=True)
    else:
        job = job_for(task, model)
        tuned, step = rivals.lora(folder, weights, checkpointing=True)
        for batch, share in rivals.schedule(job.train_rows[: rivals.BATCH], STEPS):
            take_step(job, tuned, step, batch, share)
    return {"peak": peak_memory_bytes() - imports}
