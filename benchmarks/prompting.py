"""The two stages of CBP-Tuning as benchmark runs, with the provider in the same process."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from bbt import bbt_provider
from harness import Result
from sklearn.metrics import balanced_accuracy_score
from transformers import AutoTokenizer
from tuning import recipe

from hf_quzo import load_model
from hf_quzo.blackbox import CBPConfig, CBPTuner, Provider, pretrain
from hf_quzo.blackbox.choice import Judge
from hf_quzo.blackbox.requests import Requests
from hf_quzo.blackbox.schedule import schedule_for
from hf_quzo.blackbox.vectors import load_calibrated, save_vector
from hf_quzo.tasks import Classification, Example, TaskOptions, infer_task, read_table

SCORED_ROWS, PUBLIC_ROWS, LOCAL_STEPS = 500, 600, 60


def table_of(task: str, split: str) -> Any:
    return read_table(Path(os.environ["QUZO_DATA"], task, f"{split}.jsonl"))


def examples_of(task: str, split: str) -> tuple[list[Example], bool]:
    """And whether they are of classes."""
    inferred = infer_task(table_of(task, "train"), TaskOptions(**recipe(task)))
    return inferred.examples(table_of(task, split).rows)[0], isinstance(inferred, Classification)


def provider_for(device: str, generator: str | None, model: str | None, seed: int) -> Provider:
    """Of a generator, or else BBT's for a model."""
    if generator:
        return Provider.open(generator)
    return bbt_provider(load_model(model).to(device), AutoTokenizer.from_pretrained(model), seed)


def stage_one(device: str, model: str, tasks: list[str], folder: str, **options: Any) -> Result:
    data = [(table_of(task, "train").rows, TaskOptions(**recipe(task))) for task in tasks]
    start, found = time.process_time(), pretrain(model, data, folder, overwrite=True, quiet=True, **options)
    return found | {"seconds": time.process_time() - start}


def stage_two(
    device: str,
    task: str,
    folder: str,
    seed: int,
    generator: str | None = None,
    model: str | None = None,
    public: str | None = None,
    **settings: Any,
) -> Result:
    """`public` names the task whose texts stand in for the private ones."""
    provider = provider_for(device, generator, model, seed)
    if public:
        texts = [{"sentence": row["sentence"]} for row in table_of(public, "train").rows[:PUBLIC_ROWS]]
        settings |= {"public_data": texts, "local_steps": LOCAL_STEPS}
    config = CBPConfig(folder, seed=seed, search="guided" if generator else "cma", quiet=True, **settings)
    start, found = time.process_time(), CBPTuner(provider, config).tune(table_of(task, "train").rows, **recipe(task))
    return found | {"seconds": time.process_time() - start}


def calibration_alone(device: str, generator: str, task: str, folders: list[str], **budget: int) -> Result:
    """For each seed, z0 with the calibration that the tuner would give it: from the same rows, by the same rule."""
    requests, (examples, classes) = Requests(Provider.open(generator)), examples_of(task, "train")
    z0, counts = requests.info["z0"], Counter(example.gold for example in examples)
    for seed, folder in enumerate(map(Path, folders)):
        schedule = schedule_for(len(examples), population=20, seed=seed, **budget)
        rows = [examples[row] for row in schedule.checked]
        golds, weights = np.array([row.gold for row in rows]), np.array([1 / counts[row.gold] for row in rows])
        judged = Judge(golds, weights, schedule.held_out, classes).calibrated(requests.scores(z0, rows))
        folder.mkdir(parents=True, exist_ok=True)
        save_vector(folder, z0, requests.info["fingerprint"], judged.calibration)
    return {}


def validated(
    device: str,
    task: str,
    folders: list[str | None],
    generator: str | None = None,
    model: str | None = None,
    seed: int = 0,
) -> Result:
    """The balanced accuracy of each folder's vector and calibration, where None is z0. They share the requests."""
    requests, examples = Requests(provider_for(device, generator, model, seed)), examples_of(task, "validation")[0]
    examples, info = examples[:SCORED_ROWS], requests.info
    stored = [load_calibrated(folder, info["fingerprint"]) if folder else (info["z0"], None) for folder in folders]
    tables, golds = requests.scores_under([z for z, _ in stored], examples), [example.gold for example in examples]
    guesses = [(fit(table) if fit else table).argmax(1) for table, (_, fit) in zip(tables, stored, strict=True)]
    return {"scores": [balanced_accuracy_score(golds, found) for found in guesses]}
