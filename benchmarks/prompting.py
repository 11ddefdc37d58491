"""The two stages of CBP-Tuning as benchmark runs, with the provider in the same process."""

from typing import Any

from sklearn.metrics import balanced_accuracy_score

from benchmarks.bbt import bbt_provider
from benchmarks.public_data import options_of, rows_of
from benchmarks.runner import Result, clock, device
from hf_quzo import load_model, load_tokenizer
from hf_quzo.blackbox import CBPConfig, CBPTuner, Provider, pretrain
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.vectors import load_calibrated
from hf_quzo.tasks import Example, TaskOptions, infer_task, read_table

SCORED_ROWS = 500


def examples_of(task: str, split: str) -> list[Example]:
    inferred = infer_task(read_table(rows_of(task, "train")), TaskOptions(**options_of(task)))
    return inferred.examples(rows_of(task, split))[0]


def provider_for(generator: str | None, model: str | None, seed: int) -> Provider:
    """Of a generator, or else BBT's for a model."""
    if generator:
        return Provider.open(generator)
    return bbt_provider(load_model(model).to(device()), load_tokenizer(model), seed)


def stage_one(model: str, tasks: list[str], folder: str, **options: Any) -> Result:
    data = [(rows_of(task, "train"), TaskOptions(**options_of(task))) for task in tasks]
    start = clock()
    found = pretrain(model, data, folder, overwrite=True, quiet=True, **options)
    return found | {"seconds": clock() - start}


def stage_two(
    task: str, folder: str, seed: int, generator: str | None = None, model: str | None = None, **settings: Any
) -> Result:
    provider = provider_for(generator, model, seed)
    config = CBPConfig(folder, seed=seed, search="guided" if generator else "cma", quiet=True, **settings)
    start = clock()
    found = CBPTuner(provider, config).tune(rows_of(task, "train"), **options_of(task))
    return found | {"seconds": clock() - start}


def validated(
    task: str, folder: str | None, generator: str | None = None, model: str | None = None, seed: int = 0
) -> Result:
    """The balanced accuracy of a folder's vector and calibration, or without a folder of z0."""
    requests = Requests(provider_for(generator, model, seed))
    examples = examples_of(task, "validation")[:SCORED_ROWS]
    z, calibration = load_calibrated(folder, requests.info["fingerprint"]) if folder else (requests.info["z0"], None)
    scores = requests.scores(z, examples)
    if calibration:
        scores = calibration(scores)
    return {"accuracy": balanced_accuracy_score([example.gold for example in examples], scores.argmax(1))}
