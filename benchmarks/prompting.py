"""The two stages of CBP-Tuning as benchmark runs."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvicorn
from sklearn.metrics import balanced_accuracy_score

from benchmarks.bbt import bbt_provider
from benchmarks.public_data import options_of, rows_of
from benchmarks.runner import Result, clock, device
from hf_quzo import load_model, load_tokenizer
from hf_quzo.blackbox import BlackBoxClient, CBPConfig, CBPTuner, Provider, create_app, pretrain
from hf_quzo.blackbox.user.audit import AUDIT_FILE
from hf_quzo.blackbox.user.calibration import apply_calibration
from hf_quzo.blackbox.user.choice import calibrate_if_better
from hf_quzo.blackbox.user.losses import label_targets, row_weights
from hf_quzo.blackbox.user.private import PrivateData, read_private
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.schedule import guided_population, schedule_for
from hf_quzo.blackbox.user.vectors import load_calibrated, save_vector
from hf_quzo.tasks import Example, TaskOptions

SCORED_ROWS = 500


def private_rows(task: str) -> PrivateData:
    return read_private(rows_of(task, "train"), TaskOptions(**options_of(task)))


def examples_of(task: str, split: str) -> list[Example]:
    return private_rows(task).task.examples(rows_of(task, split))[0]


def provider_for(generator: str | None, model: str | None, seed: int) -> Provider:
    """Of a generator, or else BBT's for a model."""
    if generator:
        return Provider.open(generator)
    return bbt_provider(load_model(model).to(device()), load_tokenizer(model), seed)


@contextlib.contextmanager
def over_loopback(provider: Provider, audit_log: Path) -> Iterator[BlackBoxClient]:
    token = secrets.token_hex()
    server = uvicorn.Server(uvicorn.Config(create_app(provider, token), log_config=None, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield BlackBoxClient(f"http://127.0.0.1:{listener.getsockname()[1]}", token, audit_log=audit_log)
        finally:
            server.should_exit = True
            thread.join()


def stage_one(model: str, tasks: list[str], folder: str, **options: Any) -> Result:
    """The provider publishes the texts of its own tasks."""
    data = [(rows_of(task, "train"), TaskOptions(**options_of(task))) for task in tasks]
    start = clock()
    found = pretrain(model, data, folder, public_data=data, overwrite=True, quiet=True, **options)
    return found | {"seconds": clock() - start}


def stage_two(
    task: str, folder: str, seed: int, generator: str | None = None, model: str | None = None, **settings: Any
) -> Result:
    config = CBPConfig(
        folder, seed=seed, search="guided" if generator else "cma", overwrite=True, quiet=True, **settings
    )
    log = Path(folder, AUDIT_FILE)
    log.unlink(missing_ok=True)
    with over_loopback(provider_for(generator, model, seed), log) as client:
        start = clock()
        found = CBPTuner(client, config).tune(rows_of(task, "train"), **options_of(task))
        return found | {"seconds": clock() - start}


def calibration_alone(task: str, folder: str, seed: int, generator: str, budget: int, batch_size: int) -> Result:
    """Saves z0 with the calibration that a search on the private texts would give it."""
    requests = Requests(Provider.open(generator))
    z0 = requests.info["z0"]
    examples = private_rows(task).examples
    targets = label_targets(examples)
    rows = schedule_for(len(examples), budget, batch_size, guided_population(budget, batch_size), seed).calibrating
    scores = requests.scores([z0], [examples[row] for row in rows])[0]
    calibration = calibrate_if_better(scores, targets[rows], row_weights(targets, balanced=True)[rows]).calibration
    save_vector(Path(folder), z0, requests.info["fingerprint"], calibration)
    return {}


def validated(
    task: str, folder: str | None, generator: str | None = None, model: str | None = None, seed: int = 0
) -> Result:
    """The balanced accuracy of a folder's vector and calibration, or without a folder of z0."""
    requests = Requests(provider_for(generator, model, seed))
    examples = examples_of(task, "validation")[:SCORED_ROWS]
    z, calibration = load_calibrated(folder, requests.info["fingerprint"]) if folder else (requests.info["z0"], None)
    scores = apply_calibration(calibration, requests.scores([z], examples)[0])
    return {"accuracy": balanced_accuracy_score([example.gold for example in examples], scores.argmax(1))}
