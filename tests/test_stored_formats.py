"""tests/stored holds what each version wrote. Those files never change, and every release must open them."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from processes import ROOT
from runs import logged, trainer_for
from tiny import logits_of

from hf_quzo import Predictor, load_model
from hf_quzo.blackbox import Provider, predict

ROWS = [{"text": "good"}, {"text": "bad"}]
every_version = pytest.mark.parametrize("version", ["v1", "v2"])


@pytest.fixture
def expected(version, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored" / version)  # the adapter and the generator name their base as "model"
    return json.loads(Path("expected.json").read_text())


@every_version
@pytest.mark.parametrize("name", ["model", "adapter", "checkpoint"])
def test_a_stored_model_gives_its_logits(name, expected):
    torch.testing.assert_close(logits_of(load_model(name))[0, -1, :8], torch.tensor(expected[name]), atol=1e-4, rtol=0)


@every_version
def test_a_stored_checkpoint_resumes(version, expected, tmp_path):
    trainer = trainer_for(tmp_path, model=load_model("model"), max_steps=8, pending_rank={"v2": 2}.get(version))
    trainer.train(str(shutil.copytree("checkpoint", tmp_path / "checkpoint-3")))
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == list(range(1, 9))
    stored = trainer_for(tmp_path, model=load_model("checkpoint"))
    fourth_batch = next(islice(stored.get_train_dataloader(), 3, None))
    assert logged(trainer, "loss")[3] == pytest.approx(float(stored.model(**fourth_batch).loss.detach()), abs=1e-4)


@pytest.mark.parametrize("sample", ["optimizer-v3", "optimizer-v4"])
def test_a_stored_run_of_probe_goes_on_from_its_moments_as_it_did(sample, tmp_path):
    stored = ROOT / "tests/stored" / sample
    trainer = trainer_for(tmp_path, model=load_model(ROOT / "tests/stored/v2/model"), max_steps=8, pending_rank=2)
    trainer.train(str(shutil.copytree(stored / "checkpoint-3", tmp_path / "checkpoint-3")))
    assert trainer.estimator.state.steps == 8
    before_the_rounding = json.loads((stored / "losses.json").read_text())[:7]
    assert logged(trainer, "loss")[:7] == pytest.approx(before_the_rounding, abs=2e-3)


@pytest.mark.parametrize("version", ["v1", "v2/blackbox"])
def test_a_stored_vector_works_with_its_generator(expected):
    found = predict(Provider.open("generator"), "vector", ROWS, quiet=True)
    assert [row["confidence"] for row in found] == pytest.approx(expected["confidences"], abs=1e-3)


@pytest.mark.parametrize("version", ["v2"])
def test_a_stored_gguf_file_answers_by_its_own_task(expected):
    assert Predictor.from_pretrained("model.gguf")("t 3") == pytest.approx(expected["prediction"], rel=1e-3)
