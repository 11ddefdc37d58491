from dataclasses import replace

import peft
import pytest
import torch
from runs import gain, logged, same, trained, trainer_for
from tiny import tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Probe, Settings, Step
from hf_quzo.estimators.probe.plan import make_plan
from hf_quzo.estimators.probe.regimes import REGIMES, causal_regime
from hf_quzo.quant import quantized_layers

BLOCKS, LENGTH = 6, 24


def counting_rows(count):
    """Each token follows from the one before it."""
    ids = [[20 + (start + position) % 8 for position in range(LENGTH)] for start in range(count)]
    return [{"input_ids": row, "attention_mask": [1] * LENGTH, "labels": row} for row in ids]


def prose_run(weights="int8", **settings):
    data = {"train_dataset": counting_rows(64), "eval_dataset": counting_rows(8)}
    return {"model": quantize(tiny_model(layers=BLOCKS), weights), "with_": data, **settings}


@pytest.mark.parametrize(("a_row", "name"), [(1, "labels"), (2, "labels"), (3, "text"), (15, "text"), (16, "prose")])
def test_the_regime_follows_the_scored_tokens_a_row(a_row, name):
    assert causal_regime((torch.arange(40) < a_row).expand(4, -1)) == name


@pytest.mark.parametrize("shares", [1, 4])
def test_skimmed_tokens_are_scored_not_learnt_and_within_the_steps_budget(shares):
    scored = (torch.arange(200) >= 50).expand(16, -1)
    plan = make_plan(scored, Step(0, 0, shares=shares), 16, REGIMES["prose"])
    assert len(set(plan.skimmed.tolist())) == REGIMES["prose"].most_skimmed // shares
    assert scored.flatten()[plan.skimmed].all()
    assert set(plan.skimmed.tolist()).isdisjoint(plan.learnt.tolist())


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_skimming_alone_learns_and_changes_only_the_top_block(weights, tmp_path, monkeypatch):
    monkeypatch.setitem(REGIMES, "prose", replace(REGIMES["prose"], longest_step=0.0))
    run = prose_run(weights, max_steps=12)
    before = {name: layer.codes.clone() for name, layer in quantized_layers(run["model"]).items()}
    trainer = trainer_for(tmp_path, **run)
    assert gain(trainer) > 0.3
    moved = [name for name, layer in quantized_layers(trainer.model).items() if not layer.codes.equal(before[name])]
    assert {int(name.split(".")[2]) for name in moved} == {BLOCKS - 1}


def test_an_adapter_learns_from_skimmed_tokens(tmp_path, monkeypatch):
    monkeypatch.setitem(REGIMES, "prose", replace(REGIMES["prose"], longest_step=0.0))
    run = prose_run(max_steps=12)
    run["with_"]["peft_config"] = peft.LoraConfig(target_modules="all-linear")
    assert gain(trainer_for(tmp_path, **run)) > 0.3


def test_a_share_with_nothing_to_skim_joins_one_that_has():
    model, ids = quantize(tiny_model(layers=BLOCKS)).requires_grad_(False), torch.randint(20, 28, (8, LENGTH))
    probe = Probe()
    probe.attach(model, Settings())
    losses = [lambda rows=rows: model(ids[:rows], labels=ids[:rows]).loss for rows in (1, 8)]
    assert probe.check(losses[1], Step(0, 0))
    parts = [probe.measure(loss, Step(0, 0, share, 2)) for share, loss in enumerate(losses)]
    ranks = [len(change.right) for _, change in probe.updates(parts, Step(0, 0, shares=2), 1.0)]
    learnt = LENGTH - 1 + REGIMES["prose"].most_learnt // 2
    assert ranks == [learnt] * 6 + [9 * (LENGTH - 1)] * 2


def test_layers_below_the_top_are_tuned_without_skimming(tmp_path):
    trainer = trained(tmp_path, **prose_run(target_modules=["layers.3.mlp.down_proj"]))
    assert trainer.estimator.state["regime"] == "prose"
    assert sum(layer.tuned for layer in quantized_layers(trainer.model).values()) == 1


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_run_on_prose_resumes_bit_identically(weights, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 5, "max_steps": 8}
    unbroken = trained(tmp_path / "a", **prose_run(weights, **saving))
    again = trainer_for(tmp_path / "b", **prose_run(weights, **saving))
    again.train(str(tmp_path / "a/checkpoint-5"))
    assert same(unbroken.model, again.model)
    assert logged(again, "loss") == logged(unbroken, "loss")
