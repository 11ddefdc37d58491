import pytest
import torch
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Probe, Settings, Step, Unsupported
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.passes import locate_scored
from hf_quzo.quant.randomness import Stream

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


def test_the_scored_tokens_are_found_from_the_loss_alone():
    model, batch = quantize(tiny_model()), tiny_batch()
    scored = locate_scored(attached(model).blocks, lambda: model(**batch).loss)
    assert torch.equal(scored, (batch["labels"] != -100).roll(-1, 1))


def own_estimate_and_gradient(copies, activations):
    """At a layer's output, for the last token of each row, which acts on the loss through itself alone."""
    model, ids = quantize(tiny_model(layers=4), activations=activations), tiny_batch()["input_ids"][:2, :8]
    probe = attached(model, target_modules=["layers.2.self_attn.o_proj"], num_perturbations=copies)

    def loss():
        return -model(ids).logits[:, -1].log_softmax(1)[:, 7].mean()

    seen, layer = probe.measure(loss, STEP), probe.layers[0]
    owners = torch.arange(len(seen["responses"])) % 2
    slopes, counts = solving.own_slopes(seen["gradients"], seen["responses"], owners)
    estimate = slopes @ probe.signs(layer, STEP, slopes.shape[1]).float() / counts[:, None] / seen["sizes"][0]
    outputs = []
    layer.module.register_forward_hook(lambda _, __, output: outputs.append(output.requires_grad_()))
    true = torch.autograd.grad(loss(), outputs)[0][:, -1] * (copies - 1) / copies
    return min((estimate, estimate.flip(0)), key=lambda ordered: (ordered - true).norm()), true  # tokens are shuffled


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_the_estimate_converges_on_the_gradient(activations):
    errors = []
    for copies in (8, 512):
        estimate, true = own_estimate_and_gradient(copies, activations)
        errors.append(float((estimate - true).norm() / true.norm()))
    assert errors[1] < 0.16
    assert errors[1] < errors[0] / 5  # 64 times the copies should give an eighth


def test_the_ridge_solve_moves_the_learnt_tokens_and_spares_the_rest():
    inputs = Stream().normal((12, 200)) + 1
    directions, _ = solving.ridge(inputs, learnt=4, damping=1e-4, centring=0)
    torch.testing.assert_close(directions @ inputs.T, torch.eye(4, 12), atol=2e-3, rtol=0)
