import peft
import pytest
import torch
from runs import trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Probe, ProbeConfig, Settings, Step
from hf_quzo.estimators.probe.passes import locate_scored
from hf_quzo.estimators.probe.token_choice import make_plan
from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, unpacked

STEP = Step(0, 0)
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
}


def estimate_and_gradient(arch, **settings):
    """At the last block's queries, for each row's last token. The MLP after them is silenced, so δ is exact there."""
    model, ids = (
        tiny_model(arch, **FAMILIES.get(arch, {} if "bert" in arch else GROUPED)),
        tiny_batch()["input_ids"][:4, :8],
    )
    ids[1, :5] = ids[0, :5]
    for name, parameter in model.named_parameters():
        if name.endswith(("1.mlp.down_proj.weight", "1.mlp.c_proj.weight")):
            parameter.data.mul_(1e-4)
        elif name.endswith("q_norm.weight"):
            parameter.data.uniform_(0.5, 2)
    model, probe = (
        quantize(model, activations="float").requires_grad_(False).eval(),
        Probe(ProbeConfig(depth=0.5, **settings)),
    )
    probe.attach(model, Settings())

    def loss():
        return -token_log_probs(model, {"input_ids": ids}, torch.arange(4), torch.full((4,), 7), ids[:, 0]).mean()

    assert probe.check(loss, STEP)
    (sample,), outputs = probe.measure(loss, STEP).queries, []
    order = make_plan(locate_scored(probe.blocks, loss), STEP, probe.copies, probe.config).learnt // 8
    probe.targets[0].module.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad_()))
    with unpacked(probe.blocks):
        true = torch.autograd.grad(loss(), outputs[-1])[0][order, -1]
    assert not sample.gradients[:, 64:].any()
    return sample.gradients[:, :64].float().flatten(), true[:, :64].flatten()


@pytest.mark.parametrize("arch", FAMILIES)
def test_trying_every_key_gives_the_gradient_at_the_queries(arch):
    found, true = estimate_and_gradient(arch)
    assert torch.cosine_similarity(found, true, 0) > (0.9 if arch == "qwen3" else 0.999)
    assert float(found.norm() / true.norm()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("arch", [*sorted({*CAUSAL_FAMILIES} - {*FAMILIES, "gpt_neox"}), "bert", "roberta"])
def test_the_other_known_families_turn_their_queries_downhill(arch):
    assert torch.cosine_similarity(*estimate_and_gradient(arch), 0) > 0.5


def test_a_family_that_rotates_in_its_own_way_keeps_its_queries(tmp_path):
    trainer = trainer_for(tmp_path, model=tiny_model("stablelm", num_key_value_heads=4), max_steps=2)
    trainer.train()
    assert (trainer.estimator.name, trainer.estimator.query_layers) == ("probe", [])


def test_padding_that_is_scored_spoils_nothing():
    model, ids = quantize(tiny_model(attn_implementation="eager")).requires_grad_(False), tiny_batch()["input_ids"]
    mask, probe = (torch.arange(ids.shape[1]) > 1).long().expand_as(ids), Probe()
    probe.attach(model, Settings())
    probe.state["direct"] = {target.name: 1.0 for target in probe.layers}
    (sample,) = probe.measure(lambda: model(ids, attention_mask=mask, labels=ids).loss, STEP).queries
    assert sample.gradients.isfinite().all()
    assert sample.gradients.any()


def test_layers_that_have_been_rounded_in_get_no_more_updates():
    model, batch, probe = quantize(tiny_model(layers=4), "int4").requires_grad_(False), tiny_batch(), Probe()
    probe.attach(model, Settings())
    assert probe.check(lambda: model(**batch).loss, STEP)
    probe.targets = probe.targets[2:]
    seen = probe.measure(lambda: model(**batch).loss, STEP)
    assert {target for target, _ in probe.updates([seen], STEP, 1.0)} == set(probe.targets)


def test_fewer_tries_still_point_downhill_and_parts_change_nothing(monkeypatch):
    found, true = estimate_and_gradient("llama", max_tries=64)
    assert 0.5 < torch.cosine_similarity(found, true, 0) < 0.999
    monkeypatch.setattr("hf_quzo.estimators.probe.looks.TRIED_AT_ONCE", 10)
    torch.testing.assert_close(estimate_and_gradient("llama", max_tries=64)[0], found, rtol=0.02, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "tuned"),
    [
        ({}, ["q_proj", "o_proj", "down_proj"]),
        ({"weights": "int4"}, ["q_proj", "o_proj", "down_proj"]),
        ({"with_": {"peft_config": peft.LoraConfig(target_modules="all-linear")}}, ["q_proj", "o_proj", "down_proj"]),
        ({"estimator": Probe(ProbeConfig(query_weight=0))}, ["o_proj", "down_proj"]),
        ({"target_modules": ["1.self_attn.o_proj"]}, ["o_proj"]),
    ],
)
def test_queries_are_tuned_unless_the_user_has_chosen_otherwise(options, tuned, tmp_path):
    trainer = trainer_for(tmp_path, max_steps=3, **options)
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train()
    changed = [name for name, value in trainer.model.state_dict().items() if not torch.equal(value, before[name])]
    assert {part for name in changed for part in name.split(".") if part.endswith("_proj")} == set(tuned)
