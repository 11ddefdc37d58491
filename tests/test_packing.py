import pytest
import torch
from tiny import tiny_model
from transformers import AutoModelForMaskedLM

from hf_quzo import quantize
from hf_quzo.estimators.qrge.activation_stats import output_as_leaf
from hf_quzo.modeling import vocabulary
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.log_probs import chunked_log_probs, hidden_and_head, logits_at
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, ENCODER_FAMILIES, find_packing
from hf_quzo.quant import quantized_layers

IDS = torch.tensor([[5, 6, 7, 8, 9, 4], [5, 6, 9, 8, 1, 1], [4, 6, 7, 1, 1, 1], [5, 6, 7, 8, 4, 1], [5, 6, 9, 1, 1, 1]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 1).long()}
REAL, DISTINCT = (IDS != 1).nonzero().T, 6 + 2 + 3 + 1
SMALL_HEADS = {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 3}


def family(name, **options):
    sizes = SMALL_HEADS if name in CAUSAL_FAMILIES and not name.startswith("gpt") else {}
    auto_class = AutoModelForMaskedLM if name in ENCODER_FAMILIES else None
    return quantize(tiny_model(name, auto_class, **sizes, **options)).requires_grad_(False)


def tokens_computed(model):
    counts = []
    for layer in quantized_layers(find_blocks(model)).values():
        layer.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("name", [*CAUSAL_FAMILIES, *ENCODER_FAMILIES])
def test_each_distinct_token_is_computed_once_and_gives_the_models_own_logits(name, attention):
    model = family(name, attn_implementation=attention)
    expected, counts = model(**INPUTS).logits[*REAL], tokens_computed(model)
    torch.testing.assert_close(logits_at(model, INPUTS, *REAL), expected, atol=1e-4, rtol=1e-4)
    assert set(counts) == {DISTINCT if name in CAUSAL_FAMILIES else len(REAL[0])}


def test_tokens_are_the_same_exactly_when_all_that_leads_up_to_them_is():
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        ids, mask, positions = torch.rand(3, 7, 5, generator=generator).lt(0.8).long()
        packing = find_packing({"input_ids": ids, "attention_mask": mask, "position_ids": positions}, causal=True)
        starts = [str(torch.stack([ids, mask, positions])[:, row, : end + 1]) for row in range(7) for end in range(5)]
        real = mask.flatten().nonzero()[:, 0].tolist()
        assert len(packing.kept) == len({starts[token] for token in real})
        assert all(starts[packing.kept[packing.place.flatten()[token]]] == starts[token] for token in real)


def test_backprop_through_shared_tokens_sums_the_rows_gradients():
    model = family("llama")
    gain = model.model.layers[0].input_layernorm.weight.requires_grad_()
    both = (logits_at(model, INPUTS, *REAL), model(**INPUTS).logits[*REAL])
    torch.testing.assert_close(*(torch.autograd.grad(logits.square().mean(), gain)[0] for logits in both))


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1]])},
        {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1]])},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])},
    ],
    ids=["whole rows", "padding on the left", "a hole", "two texts in a row"],
)
def test_attention_follows_the_mask_and_the_positions(more):
    model = family("mistral")
    inputs = {"input_ids": torch.arange(4, 16).view(2, 6), **more}
    real = more.get("attention_mask", torch.ones(2, 6)).nonzero().T
    expected = model(**inputs, use_cache=False).logits[*real]
    torch.testing.assert_close(logits_at(model, inputs, *real), expected, atol=1e-4, rtol=1e-4)


def test_rows_stay_apart_under_dropout():
    model = family("gpt2").train()
    logits = logits_at(model, INPUTS, torch.tensor([0, 1]), torch.tensor([1, 1]))
    assert not torch.equal(logits[0], logits[1])


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite", "roberta"])
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_chosen_logits_are_those_of_the_whole_head(name, weights):
    options = {"gemma2": SMALL_HEADS | {"final_logit_softcapping": 0.5}, "granite": {"logits_scaling": 4.0}}
    model = quantize(tiny_model(name, **options.get(name, {})), weights).requires_grad_(False)
    among = torch.arange(3 * len(REAL[0])).view(-1, 3) * 7 % 40
    expected = model(**INPUTS).logits[*REAL].gather(1, among)
    torch.testing.assert_close(logits_at(model, INPUTS, *REAL, among), expected, atol=1e-4, rtol=1e-4)


def test_chosen_logits_are_the_same_with_and_without_a_gradient():
    model = quantize(tiny_model(), "int4", activations="int8").requires_grad_(False)
    among = torch.arange(3).expand(len(REAL[0]), -1)
    plain = logits_at(model, INPUTS, *REAL, among)
    with output_as_leaf(find_blocks(model)[-1]):
        assert torch.equal(logits_at(model, INPUTS, *REAL, among), plain)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("sharpness", [1, 8])
def test_a_large_vocabulary_in_tiles_gives_the_softmax_and_nearly_its_gradient(weights, sharpness, monkeypatch):
    monkeypatch.setattr(vocabulary, "LOGITS_IN_A_TILE", 1)
    model = quantize(tiny_model(vocab_size=5000), weights).requires_grad_(False)
    hidden, head = hidden_and_head(model, INPUTS, *REAL)
    hidden = (sharpness * hidden).requires_grad_()
    logits = head(hidden)
    targets = torch.arange(len(hidden)) * 238
    targets[0] = logits[0].argmax()
    whole = logits.log_softmax(1)
    expected = whole.gather(1, targets[:, None])[:, 0]
    widths = []
    model.lm_head.register_forward_hook(lambda _, __, output: widths.append(output.shape[:-1].numel()))

    found, statistics = chunked_log_probs(model, hidden, head, targets, statistics=True)
    assert widths == [1]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    entropy, collision = -(whole.exp() * whole).sum(1), (2 * whole).logsumexp(1)
    columns = torch.stack([entropy, logits.argmax(1) == targets, logits.mean(1), collision], 1)
    torch.testing.assert_close(statistics, columns.detach(), atol=1e-3, rtol=1e-3)
    ours, exact = (torch.autograd.grad(values.sum(), hidden)[0] for values in (found, expected))
    assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("bias", [False, True])
def test_tuning_on_integer_kernels_rounds_a_float_head_even_past_a_shared_outlier_and_scoring_does_not(bias):
    model = quantize(tiny_model(vocab_size=5000), activations="int8")
    if model.model.layers[0].mlp.up_proj.matrix.kernel is None:
        pytest.skip("no integer kernel")
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, 5000)) if bias else None
    hidden, head = hidden_and_head(model.requires_grad_(False), INPUTS, *REAL)
    hidden[:, 0] += 100
    targets = torch.arange(len(hidden)) * 238
    expected = head(hidden.requires_grad_()).log_softmax(1).gather(1, targets[:, None])[:, 0]
    tuning, scoring = (chunked_log_probs(model, states, head, targets)[0] for states in (hidden, hidden.detach()))
    assert (scoring - expected).abs().max() < 1e-4 < (tuning - expected).abs().max() < 0.04
    ours, exact = (torch.autograd.grad(values.sum(), hidden)[0] for values in (tuning, expected))
    assert (ours - exact).norm() < 0.03 * exact.norm()
