import datasets
import peft
import pytest
import torch
import transformers as hf
from runs import gain, logged, rows, same, trained, trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Probe, Settings, Step
from hf_quzo.estimators.probe import copies
from hf_quzo.estimators.probe.config import PRESETS
from hf_quzo.quant import quantized_layers

BLOCKS = 6
SAVING = {"save_strategy": "steps", "save_steps": 5, "max_steps": 8}


def long_rows():
    return [{"input_ids": 2 * row["input_ids"]} for row in rows()]


def text_run(**settings):
    """Every token is scored."""
    data = [row | {"labels": row["input_ids"]} for row in long_rows()]
    model = quantize(tiny_model(layers=BLOCKS), settings.pop("weights", None))
    return {"model": model, "with_": {"train_dataset": data, "eval_dataset": data[:16]}, **settings}


def tuned_blocks(model):
    return sorted({int(name.split(".")[2]) for name, layer in quantized_layers(model).items() if layer.tuned})


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_text_is_learnt_in_the_top_blocks_and_all_of_it_is_rounded_in(weights, tmp_path):
    trainer = trainer_for(tmp_path, **text_run(weights=weights, max_steps=12))
    assert gain(trainer) > 0.3
    assert tuned_blocks(trainer.model) == [3, 4, 5]
    assert all(layer.pending_left is None for layer in quantized_layers(trainer.model).values())


def test_an_adapter_is_tuned_on_text(tmp_path):
    run = text_run()
    run["with_"]["peft_config"] = peft.LoraConfig(target_modules="all-linear")
    trainer = trained(tmp_path, **run)
    moved = [name for name, value in trainer.model.named_parameters() if "lora_B" in name and value.any()]
    assert trainer.estimator.name == "probe"
    assert sorted({int(name.split(".")[4]) for name in moved}) == [3, 4, 5]


def test_a_head_that_scores_every_token_is_still_tuned(tmp_path):
    model = tiny_model(auto_class=hf.AutoModelForTokenClassification, layers=BLOCKS)
    data = [row | {"labels": [token % 2 for token in row["input_ids"]]} for row in long_rows()]
    start = model.score.weight.detach().clone()
    trainer = trained(tmp_path, model=model, with_={"train_dataset": data})
    assert trainer.estimator.state["regime"] == "text"
    assert not torch.equal(trainer.model.score.weight, start)


def test_labels_are_learnt_in_half_of_the_blocks(tmp_path):
    assert tuned_blocks(trained(tmp_path, model=quantize(tiny_model(layers=BLOCKS))).model) == [3, 4, 5]


def test_text_keeps_the_own_estimate_for_layers_that_have_no_jacobian(tmp_path):
    assert trained(tmp_path, **text_run()).estimator.config == PRESETS["text"]
    assert trained(tmp_path, **text_run(target_modules=["q_proj", "v_proj"])).estimator.config == PRESETS["labels"]


def test_chosen_layers_stay_chosen_for_text(tmp_path):
    trainer = trained(tmp_path, **text_run(target_modules=["layers.4.mlp.down_proj"]))
    assert tuned_blocks(trainer.model) == [4]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_run_on_text_resumes_bit_identically(weights, tmp_path):
    unbroken = trained(tmp_path / "a", **text_run(weights=weights, **SAVING))
    again = trainer_for(tmp_path / "b", **text_run(weights=weights, **SAVING))
    again.train(str(tmp_path / "a/checkpoint-5"))
    assert same(unbroken.model, again.model)
    assert logged(again, "loss") == logged(unbroken, "loss")


def test_a_state_that_names_no_regime_keeps_the_layers_that_it_was_calibrated_on():
    model, batch = quantize(tiny_model(layers=BLOCKS)).requires_grad_(False), tiny_batch()
    probe = Probe()
    probe.attach(model, Settings())

    def text_loss():
        return model(batch["input_ids"], labels=batch["input_ids"]).loss

    assert probe.check(lambda: model(**batch).loss, Step(0, 0))
    stored = dict(probe.state)
    probe.attach(model, Settings())
    assert probe.check(text_loss, Step(0, 0))
    assert probe.config == PRESETS["text"]
    probe.adopt(stored)
    assert probe.check(text_loss, Step(0, 0))
    assert [target.name for target in probe.layers] == list(stored["gains"])
    assert probe.config == PRESETS["labels"]


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_copies_answer_alike_in_one_part_or_in_many(activations, monkeypatch):
    model, batch = quantize(tiny_model(), activations=activations).requires_grad_(False), tiny_batch()
    probe = Probe()
    probe.attach(model, Settings())

    def directions():
        responses = probe.measure(lambda: model(**batch).loss, Step(0, 0))["responses"]
        return torch.nn.functional.normalize(responses, dim=2)

    whole = directions()
    monkeypatch.setattr(copies, "COPIES_AT_ONCE", 1)
    assert (whole * directions()).sum(2).min() > 0.97


@pytest.mark.parametrize(("count", "extra", "stretch"), [(8, 10, 4), (32, 10, 4), (160, 2, 2), (1000, 0, 1)])
def test_an_encoder_is_damped_by_one_over_the_training_rows(count, extra, stretch, tmp_path):
    regime = trained(tmp_path, "roberta", with_={"train_dataset": rows("roberta", count)}, max_steps=1).estimator.config
    usual = PRESETS["encoder"]
    assert regime.ridge_damping(16, 3.0) - usual.ridge_damping(16, 3.0) == pytest.approx(extra)
    assert regime.longest_step / usual.longest_step == pytest.approx(stretch)


def test_a_stream_of_unknown_length_gets_no_extra_damping(tmp_path):
    stream = datasets.Dataset.from_list(rows("roberta")).to_iterable_dataset()
    trainer = trained(tmp_path, "roberta", with_={"train_dataset": stream}, max_steps=1)
    assert trainer.estimator.config == PRESETS["encoder"]
