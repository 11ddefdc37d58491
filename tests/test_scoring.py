import pytest
import torch
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model
from tiny import ARCHITECTURES, tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.modeling import log_probs as scoring

ROWS, POSITIONS = torch.tensor([0, 1, 1, 3] * 10), torch.tensor([2, 0, 1, 2] * 10)


def inputs_for(arch):
    batch = tiny_batch(arch)
    labels = batch.pop("labels")
    return batch | ({"decoder_input_ids": labels} if arch == "t5" else {})


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gemma2"])
def test_logits_match_the_models_own(arch):
    extra = {"final_logit_softcapping": 0.5, "head_dim": 16} if arch == "gemma2" else {}
    model, inputs = quantize(tiny_model(arch, **extra)), inputs_for(arch)
    expected = model(**inputs).logits[ROWS, POSITIONS]
    torch.testing.assert_close(scoring.logits_at(model, inputs, ROWS, POSITIONS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("config", [PromptTuningConfig, PrefixTuningConfig])
def test_positions_count_from_the_first_real_token(config):
    model = get_peft_model(quantize(tiny_model()), config(task_type="CAUSAL_LM", num_virtual_tokens=3))
    inputs = inputs_for("llama")
    expected = model(**inputs).logits[:, -12:][ROWS, POSITIONS]
    torch.testing.assert_close(scoring.logits_at(model, inputs, ROWS, POSITIONS), expected)


def test_chunked_log_probs_have_the_right_values_and_gradient(monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_AT_ONCE", 1)
    model, inputs, targets = quantize(tiny_model()).requires_grad_(False), inputs_for("llama"), torch.arange(40)
    gain = model.model.layers[0].input_layernorm.weight.requires_grad_()
    expected = model(**inputs).logits.log_softmax(-1)[ROWS, POSITIONS, targets]
    found = scoring.token_log_probs(model, inputs, ROWS, POSITIONS, targets)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(values.square().mean(), gain)[0] for values in (found, expected)]
    torch.testing.assert_close(*gradients)
