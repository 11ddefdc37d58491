from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Backprop, Probe, ProbeConfig, Settings, Step, Unsupported
from hf_quzo.estimators.probe import jacobians
from hf_quzo.modeling.blocks import token_mixers
from hf_quzo.quant import quantized_layers
from hf_quzo.quant.randomness import Stream
from hf_quzo.training.losses import sparse_lm_loss

STEP = Step(0, 0)
WHOLE = ProbeConfig(depth=1.0)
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


def attached(model, kind=Probe, config=WHOLE, **settings):
    estimator = kind(config)
    estimator.attach(model.requires_grad_(False), Settings(**settings))
    return estimator


def cosine(one, other):
    return float(torch.cosine_similarity(one.flatten(), other.flatten(), 0))


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("arch", FAMILIES)
def test_copies_reproduce_their_tokens_and_every_layer_gets_a_gradient(arch, attention):
    model = quantize(tiny_model(arch, attn_implementation=attention, **FAMILIES[arch]))
    probe = attached(model)
    found = probe.measure(lambda: model(**tiny_batch(arch)).loss, STEP)
    assert found.responses.keys() == {0}
    assert found.left.keys() == {target.name for target in probe.layers}


def test_a_model_in_which_tokens_mix_outside_attention_is_found_out():
    model = quantize(tiny_model())
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.roll(1, 1))
    with pytest.raises(Unsupported, match="misses its token"):
        attached(model).check(lambda: model(**tiny_batch()).loss, STEP)


def test_losses_that_probe_cannot_follow_are_named():
    model = quantize(tiny_model())
    batch = tiny_batch()
    for loss, reason in [
        (lambda: model(**batch).loss + model(**batch).loss, "more than once"),
        (lambda: model(**batch, output_hidden_states=True).hidden_states[1].sum(), "inner states"),
        (lambda: torch.tensor(model(**batch).logits.numpy().mean()), "RuntimeError"),
    ]:
        with pytest.raises(Unsupported, match=reason):
            attached(model).check(loss, STEP)


def test_a_fault_in_the_loss_is_not_taken_for_a_reason_to_fall_back():
    model = quantize(tiny_model())
    with pytest.raises(KeyError, match="misspelt"):
        attached(model).check(lambda: model(**tiny_batch())["misspelt"], STEP)


@pytest.mark.parametrize("arch", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.parametrize(("kind", "is_chained"), [(Probe, False), (Backprop, True)])
def test_only_backprop_passes_a_gradient_from_one_sublayer_to_another(kind, is_chained, arch):
    """A graph that held two sublayers would show as an attention or an MLP whose input asks for a gradient."""
    model = quantize(tiny_model(arch, layers=3))
    estimator = attached(model, kind)
    chained = []

    def note(_layer, arguments):
        chained.append(torch.is_grad_enabled() and arguments[0].requires_grad)

    last_mlp = set(estimator.blocks[-1].modules())
    last_mlp -= {part for mixer in token_mixers(estimator.blocks[-1]) for part in mixer.modules()}
    readers = (".q_proj", ".up_proj", ".c_attn", ".c_fc", ".query", ".intermediate.dense", ".q", ".wi")
    for name, layer in quantized_layers(estimator.blocks).items():
        if name.endswith(readers) and layer not in last_mlp:
            layer.register_forward_pre_hook(note)
    estimator.measure(lambda: model(**tiny_batch(arch)).loss, STEP)
    assert chained
    assert any(chained) == is_chained


def test_the_last_block_gets_its_exact_gradient():
    model = quantize(tiny_model())
    exact, probed = (
        attached(model, kind).measure(lambda: model(**tiny_batch()).loss, STEP).left for kind in (Backprop, Probe)
    )
    for name in (name for name in exact if ".layers.1." in name):
        assert cosine(probed[name], exact[name]) > 0.999
        assert float(probed[name].norm()) == pytest.approx(float(exact[name].norm()), rel=0.01)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_the_jacobians_learn_the_gradient_where_all_tokens_share_one(activations):
    """With one token a row, no gradient passes between tokens."""
    model = quantize(tiny_model(layers=4), activations=activations)
    model.model.layers[-1].self_attn.register_forward_hook(lambda _, __, output: (0 * output[0], None))
    name = "model.layers.0.mlp.down_proj"

    def loss():
        return -model(torch.tensor([[40]])).logits[0, 0].log_softmax(0)[7]

    exact = attached(model, Backprop).measure(loss, STEP).left[name]
    probe = attached(model)
    cosines = []
    for index in range(20):
        found = probe.measure(loss, Step(0, index))
        cosines.append(cosine(found.left[name], exact))
        probe.observe([found])
    assert cosines[0] < 0.8
    assert cosines[-1] > 0.95


def test_shared_starts_and_padding_leave_the_gradient_as_it_is():
    model = quantize(tiny_model(layers=3))
    batch = tiny_batch()
    batch["input_ids"][1] = batch["input_ids"][0].where(batch["attention_mask"][1].bool(), 1)
    plain = attached(model).measure(lambda: model(**batch).loss, STEP)
    packed = attached(model).measure(lambda: sparse_lm_loss(model, batch, None), STEP)
    assert min(cosine(packed.left[name], plain.left[name]) for name in plain.left) > 0.999


def test_copies_thin_out_once_the_jacobians_are_known():
    model = quantize(tiny_model())
    probe = attached(model, num_perturbations=4)
    copied = []
    for index in range(9):
        found = probe.measure(lambda: model(**tiny_batch()).loss, Step(0, index))
        list(probe.updates([found], Step(0, index), 1.0))
        copied.append(bool(found.responses))
    assert copied == [True, True, False, False, True, False, False, False, True]


def test_blocks_share_jacobians_where_memory_is_short():
    assert jacobians.block_runs(2, 5, 64, 2**20) == [range(2, 3), range(3, 4), range(4, 5)]
    assert jacobians.block_runs(2, 7, 64, 2 * 4 * 64**2) == [range(2, 5), range(5, 7)]
    assert jacobians.block_runs(2, 7, 64, 1) == [range(2, 7)]
    assert jacobians.block_runs(1, 1, 64, 1) == []
    model = quantize(tiny_model(layers=4))
    probe = attached(model, config=ProbeConfig(depth=1.0, jacobian_bytes=1))
    probe.check(lambda: model(**tiny_batch()).loss, STEP)
    assert probe.state.jacobians.keys() == {0}


def test_a_running_fit_finds_a_linear_map():
    stream = Stream("fit")
    true = stream.normal((16, 16)) / 8
    fitted = torch.zeros(16, 16)
    for seen in range(0, 1600, 32):
        signs = stream.signs((32, 16))
        jacobians.fit(fitted, jacobians.Responses(signs, signs.float() @ true), seen)
    torch.testing.assert_close(fitted, true, atol=0.01, rtol=0)


def test_two_threads_probing_two_models_with_one_config_do_not_affect_each_other():
    models = [quantize(tiny_model()), quantize(tiny_model())]
    for module in models[1].modules():
        if hasattr(module, "config"):
            module.config = models[0].config
    batches = [tiny_batch(), tiny_batch(rows=3, length=9)]

    def responses(model, batch):
        steps = (attached(model).measure(lambda: model(**batch).loss, Step(0, index)) for index in range(8))
        return torch.stack([found.responses[0].deviations for found in steps])

    alone = list(map(responses, models, batches))
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, alone, pool.map(responses, models, batches)))
