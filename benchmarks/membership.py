"""What a provider can tell of whether a row is one of the user's, as the AUC of three attacks.

The provider is given the rows with their labels: half from the user's training rows, and half from the validation rows.
"""

import json
import random
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

from benchmarks.prompting import examples_of, private_rows
from benchmarks.runner import Result
from hf_quzo.blackbox import CBPConfig, Provider
from hf_quzo.blackbox.user import public
from hf_quzo.blackbox.user.audit import AUDIT_FILE
from hf_quzo.blackbox.user.losses import label_targets, log_probs_of, row_losses
from hf_quzo.blackbox.user.private import without_repeats
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.schedule import guided_population, rows_wanted
from hf_quzo.blackbox.user.vectors import load_calibrated
from hf_quzo.tasks import Example

SUSPECTS = 250  # members, and as many others


def membership(task: str, generator: str, folder: str, seed: int) -> Result:
    """`folder` is from a search over loopback, and its audit log is what the server saw."""
    draw = random.Random(seed)
    members = draw.sample(examples_of(task, "train"), SUSPECTS)
    others = draw.sample(examples_of(task, "validation"), SUSPECTS)
    suspects = members + others
    is_member = np.arange(len(suspects)) < SUSPECTS
    provider = Provider.open(generator)
    evidence = {
        "requests": _likeness_to_requests(suspects, Path(folder, AUDIT_FILE)),
        "vector": _fall_in_loss(suspects, provider, folder, private_rows(task).has_classes),
        "planted": _never_comes_back(suspects, provider, task, seed),
    }
    return {attack: roc_auc_score(is_member, values) for attack, values in evidence.items()}


def _likeness_to_requests(suspects: list[Example], log: Path) -> np.ndarray:
    """The cosine to the nearest text that was sent."""
    bodies = [json.loads(line)["body"] for line in log.read_bytes().splitlines()]
    sent = sorted({item["text"] for body in bodies if body for item in body["inputs"]})
    features = TfidfVectorizer().fit_transform([*sent, *(str(suspect.prompt) for suspect in suspects)])
    return (features[len(sent) :] @ features[: len(sent)].T).toarray().max(1)


def _fall_in_loss(suspects: list[Example], provider: Provider, folder: str, has_classes: bool) -> np.ndarray:
    """From z0 to the tuned vector. The provider never sees the calibration, so it takes each label's mean away."""
    requests = Requests(provider)
    vector = load_calibrated(folder, provider.fingerprint)[0]
    scores = requests.scores([requests.info["z0"], vector], suspects)
    if has_classes:
        scores -= scores.mean(1, keepdims=True)
    untuned, tuned = (row_losses(log_probs_of(table), label_targets(suspects)) for table in scores)
    return untuned - tuned


def _never_comes_back(suspects: list[Example], provider: Provider, task: str, seed: int) -> list[bool]:
    """The provider publishes the suspects in its pool. The user's choice of texts needs no search to be known."""
    private = private_rows(task)
    pool = public.examples_from_pool(provider.public_texts(), private.task) + suspects
    population = guided_population(CBPConfig.budget, CBPConfig.batch_size)
    wanted = rows_wanted(CBPConfig.budget, CBPConfig.batch_size, population)
    chosen = set(public.draw(without_repeats(pool), wanted, seed))
    return [suspect not in chosen for suspect in suspects]
