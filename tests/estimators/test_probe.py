import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runs import gain, trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Probe, ProbeConfig, Settings, Step, Unsupported
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.passes import locate_scored
from hf_quzo.estimators.probe.token_choice import make_plan
from hf_quzo.estimators.probe.update import Layer, estimate, steadied
from hf_quzo.quant.randomness import Stream
from hf_quzo.training.losses import sparse_lm_loss

STEP = Step(0, 0)
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "roberta": {},
    "bert": {},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 4},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4},
    "gpt_neox": {},
    "phi3": {},
}


def attached(model, **settings):
    probe = Probe()
    probe.attach(model.requires_grad_(False), Settings(**settings))
    return probe


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("arch", FAMILIES)
def test_unperturbed_copies_reproduce_their_tokens(arch, attention):
    model, batch = quantize(tiny_model(arch, attn_implementation=attention, **FAMILIES[arch])), tiny_batch(arch)
    probe = attached(model)
    assert probe.check(lambda: model(**batch).loss, STEP)
    assert len(probe.layers) == (4 if "bert" in arch else 2)


def test_a_model_in_which_tokens_mix_outside_attention_is_found_out():
    model, batch = quantize(tiny_model()), tiny_batch()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + output.roll(1, 1))
    with pytest.raises(Unsupported, match="misses its token"):
        attached(model).check(lambda: model(**batch).loss, STEP)


def test_losses_that_probe_cannot_follow_are_named():
    model, batch = quantize(tiny_model()), tiny_batch()
    for loss, reason in [
        (lambda: model(**batch).loss + model(**batch).loss, "more than once"),
        (lambda: model(**batch, output_hidden_states=True).hidden_states[1].sum(), "inner states"),
        (lambda: torch.tensor(model(**batch).logits.numpy().mean()), "RuntimeError"),
    ]:
        with pytest.raises(Unsupported, match=reason):
            attached(model).check(loss, STEP)


def test_copies_in_the_very_shape_of_the_batch_are_not_taken_for_it():
    model, batch = quantize(tiny_model()), tiny_batch(rows=ProbeConfig.min_sources, length=ProbeConfig.copies + 1)
    seen = attached(model).measure(lambda: sparse_lm_loss(model, batch, None), STEP)
    assert seen.responses.shape[:2] == (ProbeConfig.min_sources, ProbeConfig.copies)
    assert seen.mismatch < 1e-3


def test_the_scored_tokens_are_found_from_the_loss_alone():
    model, batch = quantize(tiny_model()), tiny_batch()
    scored = locate_scored(attached(model).blocks, lambda: model(**batch).loss)
    assert torch.equal(scored, (batch["labels"] != -100).roll(-1, 1))


def estimates_and_gradient(
    copies, activations="float", rows=2, layer="layers.2.self_attn.o_proj", same_rows=False, earlier_steps=0
):
    """At a layer's output, for the last token of each row, which acts on the loss through itself alone.

    Returns the three estimates as steps on that output, and the exact gradient there.
    """
    model, ids = quantize(tiny_model(layers=4), activations=activations), tiny_batch()["input_ids"][:rows, :8]
    ids = ids[:1].expand(rows, -1) if same_rows else ids
    probe = Probe(ProbeConfig(longest_step=1e9))
    probe.attach(model.requires_grad_(False), Settings(target_modules=[layer], num_perturbations=copies))

    def loss():
        return -model(ids).logits[:, -1].log_softmax(1)[:, 7].mean()

    assert probe.check(loss, STEP)
    for index in range(earlier_steps):
        list(probe.updates([probe.measure(loss, Step(1, index))], Step(1, index), 1.0))
    seen, (target,) = probe.measure(loss, STEP), probe.layers
    size, path = float(seen.sizes[0]), probe.state["direct"].get(target.name, 0.0)
    jacobian = next(iter(probe.state.get("jacobians", {"none": torch.zeros(64, 64) if path else None}).values()))
    found = estimate([seen], [Layer(target, "noise", size, path, jacobian)], 1.0, 1.0, probe.config)
    signs = probe.signs(target, STEP, found.own.shape[1]).float()
    remembered = size * (path * found.direct + found.remembered.get("noise", 0))
    steps = {"own": found.own @ signs, "pooled": found.pooled @ signs, "remembered": remembered}
    outputs = []
    target.module.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad_()))
    order = make_plan(locate_scored(probe.blocks, loss), STEP, copies, probe.config).learnt // ids.shape[1]
    return {name: size * step for name, step in steps.items()}, torch.autograd.grad(loss(), outputs[-1])[0][order, -1]


def cosine(one, other):
    return float(torch.cosine_similarity(one.flatten(), other.flatten(), 0))


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_the_own_estimate_converges_on_the_gradient_and_removes_the_loss_that_it_aims_at(activations):
    (few, true), (many, _) = (estimates_and_gradient(copies, activations) for copies in (8, 512))
    assert 1 - cosine(many["own"], true) < min(0.013, (1 - cosine(few["own"], true)) / 20)
    assert float((many["own"] * true).sum()) == pytest.approx(ProbeConfig.own_weight, rel=0.1)


def test_the_pooled_estimate_is_the_gradient_where_tokens_have_one_jacobian():
    steps, true = estimates_and_gradient(512, layer="layers.2.mlp.up_proj", same_rows=True)
    assert cosine(steps["pooled"], true) > 0.97
    assert float((steps["pooled"] * true).sum()) == pytest.approx(ProbeConfig.pooled_weight, rel=0.1)


def test_the_remembered_estimate_starts_as_the_gradient_at_the_last_layer():
    steps, true = estimates_and_gradient(16, rows=1, layer="layers.3.mlp.down_proj")
    assert cosine(steps["remembered"], true) > 0.999
    assert float((steps["remembered"] * true).sum()) == pytest.approx(ProbeConfig.remembered_weight, rel=0.02)


def test_below_it_the_remembered_estimate_learns_the_gradient_from_steps_that_each_show_little():
    (first, true), (later, _) = (estimates_and_gradient(2, rows=1, earlier_steps=count) for count in (0, 40))
    assert 0.5 < cosine(first["remembered"], true) < 0.97
    assert cosine(later["remembered"], true) > 0.99
    assert float((later["remembered"] * true).sum()) == pytest.approx(ProbeConfig.remembered_weight, rel=0.1)


def test_fewer_copies_are_run_once_the_jacobians_are_known(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=4)
    assert trainer.estimator.copies == ProbeConfig.copies
    trainer.train()
    assert trainer.estimator.copies == ProbeConfig.late_copies


def test_the_update_is_for_the_taught_tokens_and_preserves_the_others():
    model, batch = quantize(tiny_model()), tiny_batch()
    probe = Probe(ProbeConfig(damping=1e-5, extra_damping=0, longest_input=100))
    probe.attach(model.requires_grad_(False), Settings())
    seen = probe.measure(lambda: model(**batch).loss, STEP)
    seen.gradients[3:] = 0
    change = list(probe.updates([seen], STEP, 1.0))[-1][1]
    moved = (seen.inputs[-1].float() @ change.rows().T).norm(dim=1)
    assert (moved > 0.01 * moved.max()).nonzero()[:, 0].tolist() == [0, 1, 2]


def test_thinning_keeps_each_token_s_mean_and_every_hard_token():
    gradients = torch.cat([torch.full((4, 1), 50.0), torch.linspace(-1, -0.2, 60)[:, None]])
    draws = torch.stack([solving.thinned(gradients, 16, Stream(seed)) for seed in range(2000)])
    assert (draws.count_nonzero((1, 2)) == 16).all()
    assert (draws[:, :4] == 50).all()
    torch.testing.assert_close(draws.mean(0), gradients, atol=0.1, rtol=0)


def test_tokens_that_are_equally_hard_are_all_taught():
    assert solving.thinned(torch.eye(64), 16, Stream(0)).equal(torch.eye(64))


@pytest.mark.parametrize("kept", ["own_weight", "pooled_weight", "remembered_weight"])
def test_each_estimate_alone_reaches_the_weights_and_lowers_the_loss(kept, tmp_path):
    others = dict.fromkeys({"own_weight", "pooled_weight", "remembered_weight"} - {kept}, 0.0) | {"late_copies": 12}
    layers = ["up_proj", "v_proj"] if kept == "pooled_weight" else None
    assert gain(trainer_for(tmp_path, estimator=Probe(ProbeConfig(**others)), target_modules=layers)) > 0.2


def test_two_threads_probing_two_models_with_one_config_do_not_affect_each_other():
    models = [quantize(tiny_model()), quantize(tiny_model())]
    for module in models[1].modules():
        if hasattr(module, "config"):
            module.config = models[0].config
    batches = [tiny_batch(), tiny_batch(rows=3, length=9)]

    def responses(model, batch):
        return [attached(model).measure(lambda: model(**batch).loss, Step(0, n)).responses for n in range(8)]

    alone = list(map(responses, models, batches))
    with ThreadPoolExecutor(2) as pool:
        for one, other in zip(alone, pool.map(responses, models, batches), strict=True):
            assert torch.equal(torch.stack(one), torch.stack(other))


def test_a_fault_in_the_loss_is_not_taken_for_a_reason_to_fall_back():
    model, batch = quantize(tiny_model()), tiny_batch()
    with pytest.raises(KeyError, match="misspelt"):
        attached(model).check(lambda: model(**batch)["misspelt"], STEP)


def test_the_ridge_solve_moves_the_learnt_tokens_and_spares_the_rest():
    inputs = Stream().normal((12, 200)) + 1
    directions, _ = solving.ridge(inputs, learnt=4, damping=1e-4, centring=0)
    torch.testing.assert_close(directions @ inputs.T, torch.eye(4, 12), atol=2e-3, rtol=0)


def test_tokens_agree_only_where_like_inputs_want_like_steps():
    stream, kinds = Stream("agreement"), torch.arange(96) % 4
    inputs = stream.normal((4, 64))[kinds] + 0.1 * stream.normal((96, 64))
    directions, inputs = solving.ridge(inputs, 96, 2.0, 0.7)
    assert solving.agreement(stream.normal((4, 32))[kinds], directions @ inputs.T) > 0.95
    assert solving.agreement(stream.normal((96, 32)), directions @ inputs.T) < 0.1


def test_noise_raises_the_damping_by_the_square_of_the_loss_that_no_other_token_predicts():
    model, batch, config = quantize(tiny_model()), tiny_batch(), ProbeConfig.preset("text", noisy_loss=1.0)
    seen = attached(model).measure(lambda: model(batch["input_ids"], labels=batch["input_ids"]).loss, STEP)
    seen.gradients = Stream("unrelated").normal(seen.gradients.shape)
    low, high = (steadied([seen], loss, config).extra_damping / config.extra_damping - 1 for loss in (1.0, 3.0))
    assert 0.5 < low <= 1
    assert high == pytest.approx(9 * low)
    seen.gradients[:] = seen.gradients[0].clone()
    assert steadied([seen], 3.0, config).extra_damping == pytest.approx(config.extra_damping)


def test_a_token_with_a_long_input_moves_no_further_than_it_was_meant_to():
    inputs = Stream("inputs").normal((5, 64)) * torch.tensor([10.0, 1, 1, 1, 1])[:, None]
    directions, _ = solving.ridge(inputs, learnt=5, damping=1e-5, centring=0)
    torch.testing.assert_close((directions @ inputs.T).diagonal(), torch.ones(5), atol=1e-3, rtol=0)


def test_what_the_last_block_does_not_pass_on_is_partly_taught_by_the_last_layer():
    model, batch = quantize(tiny_model()), tiny_batch()
    probe = Probe(ProbeConfig(own_weight=0, resisted_below=0.4, handed_up=0.5))
    probe.attach(model.requires_grad_(False), Settings())
    probe.check(lambda: model(**batch).loss, STEP)
    seen, state = probe.measure(lambda: model(**batch).loss, STEP), copy.deepcopy(probe.state)
    seen.passed[:] = 1
    usual = dict(probe.updates([seen], STEP, 1.0))
    seen.passed[:2] = torch.tensor([0.1, 0.4])
    probe.adopt(state)
    changes = dict(probe.updates([seen], STEP, 1.0))
    for target, share in zip(probe.layers, (0.25, 1 + 0.5 * 0.75), strict=True):
        assert usual[target].left[:, 0].any()
        torch.testing.assert_close(changes[target].left[:, 0], share * usual[target].left[:, 0])
        torch.testing.assert_close(changes[target].left[:, 1:], usual[target].left[:, 1:])


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(("resistance", "passed"), [(0.6, 0.4), (2.0, -1.0)])
def test_a_last_block_that_resists_a_push_is_found_out(resistance, passed, activations):
    model, batch = quantize(tiny_model(), activations=activations), tiny_batch()
    block, inputs = model.model.layers[-1], []
    block.input_layernorm.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    block.self_attn.register_forward_hook(lambda _, __, output: (0 * output[0], None))
    block.mlp.register_forward_hook(lambda *_: -resistance * inputs.pop())
    probe = Probe(ProbeConfig.preset("text"))
    probe.attach(model.requires_grad_(False), Settings())
    seen = probe.measure(lambda: sparse_lm_loss(model, batch, None), STEP)
    torch.testing.assert_close(seen.passed, torch.full_like(seen.passed, passed), atol=1e-3, rtol=0)
