import pytest
import torch
from optimum import quanto
from tiny import logits_of, save_tiny, tiny_model
from transformers import AutoModelForCausalLM, QuantoConfig

from hf_quzo import QuZOError, load_model, quantize
from hf_quzo.quant import quantized_layers

QTYPES = {"int8": quanto.qint8, "int4": quanto.qint4, "int2": quanto.qint2, "float8": quanto.qfloat8}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", QTYPES)
def test_a_frozen_quanto_model_keeps_its_codes_which_are_the_ones_we_make(weights, dtype, tmp_path):
    theirs = tiny_model(width=256).to(dtype)
    quanto.quantize(theirs, weights=QTYPES[weights], exclude="lm_head")
    quanto.freeze(theirs)
    adopted = quantize(theirs)
    ours = quantize(tiny_model(width=256).to(dtype), weights, recipe=1)
    for one, other in zip(quantized_layers(adopted).values(), quantized_layers(ours).values(), strict=True):
        assert torch.equal(one.codes, other.codes)
    adopted.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(adopted))


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_a_tied_head_that_quanto_quantized_survives_saving(arch, tmp_path):
    model = tiny_model(arch)
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    assert len(quantized_layers(quantize(model))) >= 8
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(model))


def test_a_model_from_quanto_config_is_taken_over(tmp_path):
    folder = save_tiny("llama", tmp_path)
    model = quantize(AutoModelForCausalLM.from_pretrained(folder, quantization_config=QuantoConfig("int4")))
    assert torch.equal(logits_of(model), logits_of(load_model(folder, "int4", recipe=1)))
    with pytest.raises(QuZOError, match="already has int4"):
        quantize(model, "int8")


def test_the_weight_is_a_quanto_tensor_that_refuses_writes():
    layer = next(iter(quantized_layers(quantize(tiny_model())).values()))
    assert isinstance(layer.weight, quanto.QTensor)
    torch.testing.assert_close(layer.weight.dequantize(), layer.dequantize())
    with pytest.raises(QuZOError):
        layer.weight.add_(1)
