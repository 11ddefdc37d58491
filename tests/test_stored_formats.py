"""tests/stored holds what version 1 wrote. Those files never change, and every release must open them."""

import json
import shutil

import pytest
import torch
from processes import ROOT
from runs import trainer_for
from tiny import logits_of

from hf_quzo import load_model
from hf_quzo.blackbox import Provider, predict

ROWS = [{"text": "good"}, {"text": "bad"}]


@pytest.fixture
def expected(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored/v1")  # the adapter and the generator name their base as "model"
    return json.loads((ROOT / "tests/stored/v1/expected.json").read_text())


@pytest.mark.parametrize("name", ["model", "adapter", "checkpoint"])
def test_a_stored_model_gives_its_logits(name, expected):
    torch.testing.assert_close(logits_of(load_model(name))[0, -1, :8], torch.tensor(expected[name]), atol=1e-4, rtol=0)


def test_a_stored_checkpoint_resumes(expected, tmp_path):
    trainer = trainer_for(tmp_path, model=load_model("model"), max_steps=8)
    trainer.train(str(shutil.copytree("checkpoint", tmp_path / "checkpoint-3")))
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == list(range(1, 9))


def test_a_stored_vector_works_with_its_generator(expected):
    found = predict(Provider.open("generator"), "vector", ROWS, quiet=True)
    assert [row["confidence"] for row in found] == pytest.approx(expected["confidences"], abs=1e-3)
