"""Whole commands, ours and stock TRL's, each in a new process with no allocator setting in its environment."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft

from benchmarks.runner import ROOT, Result
from benchmarks.tuning import job_for, score
from hf_quzo import load_model
from hf_quzo.tasks.scorers.label_words import LabelWordScorer
from hf_quzo.workflow.files.job_inputs import read_job
from hf_quzo.workflow.run.job import Job


def metered(module: str, *arguments: Any) -> Result:
    """The module's own report, with the processor's and the wall's seconds from its start to its exit."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "THP_"))}
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", f"benchmarks.{module}", report, *arguments]
        used = _seconds_of_children()
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True, stdout=sys.stderr)
        times = {"seconds": _seconds_of_children() - used, "wall": time.perf_counter() - start}
        return json.loads(report.read_text()) | times


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def quzo(command: str, after_imports: bool = False, **options: Any) -> Result:
    """An option that is True is a switch."""
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    return metered("metered_quzo", *(["--after_imports"] if after_imports else []), command, *flags)


def train(output_dir: str, **options: Any) -> Result:
    """`train_seconds` is by the wall, so it is given as the same share of the processor's time."""
    run = quzo("train", output_dir=output_dir, overwrite=True, **options)
    results = json.loads(Path(output_dir, "results.json").read_text())
    if results["estimator"] != "probe":
        raise SystemExit(f"The run fell back on {results['estimator']}, so its figures would be another method's.")
    return run | {"train_seconds": results["train_seconds"] * run["seconds"] / run["wall"]}


def estimate(**options: Any) -> Result:
    with TemporaryDirectory() as folder:
        path = Path(folder, "estimate.json")
        run = quzo("estimate", output=path, **options)
        said = json.loads(path.read_text())
    return said | {"seconds": said["seconds"] * run["seconds"] / run["wall"]}


def train_by_trl(tokens_of: dict[str, Any], **settings: Any) -> Result:
    """On the very tokens that `quzo train` would read, which spares TRL the tokenizing.

    Args:
        tokens_of: The arguments of `job_for`, or else a `model` and a `data` file.
        settings: Of `stock_trl.train`.
    """
    if "task" in tokens_of:
        job = job_for(**tokens_of)
    else:
        data = tokens_of["data"]
        job = Job.prepare(tokens_of["model"], *read_job(data, data, None, None, {}), None)
    with TemporaryDirectory() as folder:
        rows = Path(folder, "rows.json")
        rows.write_text(json.dumps(token_rows(job)))
        return metered("stock_trl", json.dumps(settings | {"rows": str(rows)}))


def token_rows(job: Job) -> list[dict[str, list[int]]]:
    """A label is taught as its whole word."""
    scorer = job.scorer
    rows = []
    for row in job.train_rows:
        prompt = row.context.before
        answer = scorer.label_tokens[row.example.gold] if isinstance(scorer, LabelWordScorer) else row.answers[0]
        rows.append({"input_ids": [*prompt, *answer], "completion_mask": [0] * len(prompt) + [1] * len(answer)})
    return rows


def score_saved(task: str, model: str, folder: str, is_adapter: bool = False) -> Result:
    """On the validation rows. An adapter from TRL goes on the float model that it was trained on."""
    tuned = peft.PeftModel.from_pretrained(load_model(model, "none"), folder) if is_adapter else load_model(folder)
    return score(job_for(task, model), tuned)
