"""A score claims no more than its rows can show."""

import json
import random

import numpy as np
import pytest

from hf_quzo.blackbox import CBPConfig, CBPTuner
from hf_quzo.blackbox.user import report
from hf_quzo.blackbox.user.choice import is_clearly_worse
from hf_quzo.blackbox.user.private import read_private
from hf_quzo.blackbox.user.schedule import schedule_for
from hf_quzo.tasks import TaskOptions

BIAS = np.array([6, 0])


class Recording:
    """A back end whose scores are random, linear in the vector, and biased. It keeps each request's texts."""

    def __init__(self):
        self.requests = []

    def info(self):
        return {"fingerprint": "", "layout": "deep", "z0": [0.0] * 8, "limits": {}}

    def score(self, vectors, inputs, truncate):
        self.requests.append([item["text"] for item in inputs])
        slopes = [np.random.default_rng(list(item["text"].encode())).normal(size=(2, 9)) for item in inputs]
        return [[(slope @ [1, *vector] + BIAS).tolist() for slope in slopes] for vector in vectors]


def tune(backend, folder, rows, **settings):
    return CBPTuner(backend, CBPConfig(folder, budget=100, population=9, send_texts=True, **settings)).tune(rows)


def random_rows(count, seed):
    rng = random.Random(seed)
    return [{"text": f"row {seed} {index}", "label": rng.choice("aab")} for index in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_random_labels_claim_no_gain_and_lose_no_vector(seed, tmp_path, capsys):
    results = tune(Recording(), tmp_path, random_rows(60, seed))
    assert results["comparison"]["verdict"] == "unclear"
    assert results["kept"] == "tuned"
    assert any(json.loads((tmp_path / "vector.json").read_text())["vector"])
    low, high = results["after"]["balanced_accuracy_interval"]
    printed = capsys.readouterr().out
    assert "On 12 held-out rows with your labels" in printed
    assert f"({100 * low:.1f} to {100 * high:.1f}) tuned" in printed
    assert "no gain is claimed" in printed


def learnable_rows(count):
    """Labelled by the back end's own scores under some vector, without the bias."""
    rows = random_rows(count, 0)
    inputs = [{"text": f"Text: {row['text']}\nLabel:"} for row in rows]
    scores = np.array(Recording().score([[9.0] + [0] * 7], inputs, False)[0])
    return [row | {"label": "ab"[gold]} for row, gold in zip(rows, (scores - BIAS).argmax(1), strict=True)]


def test_a_real_gain_is_claimed(tmp_path):
    results = tune(Recording(), tmp_path, learnable_rows(500))
    assert results["comparison"]["verdict"] == "better"


def test_the_scored_rows_have_no_say_in_the_vector_or_its_calibration(tmp_path):
    rows = learnable_rows(200)
    scored = schedule_for(len(rows), 100, 32, 9, 0).scored
    swapped = [dict(row) for row in rows]
    for index, other in zip(scored, reversed(scored), strict=True):  # the classes keep their sizes
        swapped[index]["label"] = rows[other]["label"]
    first = tune(Recording(), tmp_path / "first", rows)
    second = tune(Recording(), tmp_path / "second", swapped)
    assert first["after"] != second["after"]
    assert "calibration" in json.loads((tmp_path / "first/vector.json").read_text())
    assert (tmp_path / "first/vector.json").read_text() == (tmp_path / "second/vector.json").read_text()


def test_a_repeated_text_is_never_both_searched_on_and_held_out(tmp_path):
    spellings = [str, str.upper, "  {} ".format, str.title, str] * 2
    rows = [row | {"text": spell(row["text"])} for spell in spellings for row in random_rows(12, 0)]
    backend = Recording()
    results = tune(backend, tmp_path, rows)
    *searched, final = [{text.lower() for text in request} for request in backend.requests]
    assert len(final - set.union(*searched)) == 3  # two to score, and one to choose by
    assert (results["after"]["rows"], results["data"]["rows"], results["data"]["repeated"]) == (2, 12, 108)


def test_a_repeated_text_keeps_its_commonest_label():
    rows = [{"text": "same", "label": label} for label in "abb"] + [{"text": "other", "label": "a"}]
    private = read_private(rows, TaskOptions(task="classification"))
    assert [example.answer for example in private.examples] == ["b", "a"]


@pytest.mark.parametrize("rows", [12, 100])
def test_intervals_hold_the_truth_and_noise_is_seldom_called_a_gain(rows):
    rng = np.random.default_rng(0)
    covered = []
    gains = []
    for _ in range(200):
        targets = np.eye(3)[rng.choice(3, rows, p=[0.6, 0.3, 0.1])]
        truth = rng.uniform(0.3, 0.95)
        before, after = targets * rng.choice([1, -1], (2, rows, 1), p=[truth, 1 - truth])
        low, high = report.measure(after, targets, True)["balanced_accuracy_interval"]
        covered.append(low <= truth <= high)
        gains.append(report.compare(before, after, targets, True)["verdict"] == "better")
    assert np.mean(covered) >= 0.92
    assert np.mean(gains) <= 0.04


def test_favouring_the_common_class_is_no_gain():
    targets = np.eye(2)[[0] * 900 + [1] * 100]
    always = [np.tile(scores, (1000, 1)) for scores in np.eye(2)]
    assert report.compare(always[1], always[0], targets, True)["verdict"] == "unclear"


def test_only_clear_harm_discards_the_search():
    targets = np.eye(2)[np.arange(40) % 2]
    weights = np.ones(40)
    two_wrong = np.r_[-targets[:2], targets[2:]]
    assert not is_clearly_worse(two_wrong, targets, targets, weights)
    assert is_clearly_worse(np.r_[-targets[:20], targets[20:]], targets, targets, weights)
    assert not is_clearly_worse(targets / 100, 3 * two_wrong, targets, weights)  # less sure, and more often right
