import copy

import peft
import pytest
import torch
import transformers
from tiny import ARCHITECTURES, logits_of, tiny_batch, tiny_model

from hf_quzo import QuZOError, export_model, load_model, merge_adapter, quantize
from hf_quzo.quant import quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def with_lora(arch="llama", weights="int8", size=0.03, recipe=None):
    torch.manual_seed(0)
    base = quantize(tiny_model(arch), weights, recipe=recipe)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size)
    return model.eval()


@pytest.mark.parametrize("size", [0.03, 3.0], ids=["within the range", "beyond it"])
def test_merging_keeps_the_adapter(size, tmp_path):
    model = with_lora(size=size)
    adapted = logits_of(model)
    bare = logits_of(quantize(tiny_model()))
    merged = merge_adapter(model)
    assert not any("lora" in name for name in merged.state_dict())
    assert (logits_of(merged) - adapted).norm() < 0.25 * (bare - adapted).norm()
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(merged))


@pytest.mark.parametrize("recipe", [None, 1])
def test_a_strong_adapter_survives_a_merge_into_int4(recipe):
    model = with_lora(weights="int4", size=0.3, recipe=recipe)
    adapted = logits_of(model)
    effect = (logits_of(quantize(tiny_model(), "int4", recipe=recipe)) - adapted).norm()
    rows = tiny_batch()["input_ids"].tolist()
    uncompensated, on_own_text, on_these_rows = (
        (logits_of(merge_adapter(copy.deepcopy(model), sample)) - adapted).norm() for sample in ([], None, rows)
    )
    assert on_these_rows < on_own_text < uncompensated
    assert on_own_text < 0.25 * effect


def test_an_adapter_below_half_a_step_of_int4_is_not_rounded_away():
    model = with_lora(weights="int4", size=0.01)
    wrapper = model.base_model.model.model.layers[0].mlp.up_proj
    before = wrapper.base_layer.dequantize()
    delta = wrapper.get_delta_weight("default").detach()
    change = quantized_layers(merge_adapter(model))["model.layers.0.mlp.up_proj"].dequantize() - before
    assert float((change * delta).sum() / delta.square().sum()) == pytest.approx(1, abs=0.2)


def test_pefts_own_merge_raises_where_it_would_drop_the_adapter():
    with pytest.raises(QuZOError, match="merge_adapter"):
        with_lora().merge_and_unload()


def test_a_prompt_cannot_be_merged():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(QuZOError, match="Keep the adapter"):
        merge_adapter(peft.get_peft_model(quantize(tiny_model()), config))


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_an_export_is_an_ordinary_model_with_the_same_logits(arch, adapter, tmp_path):
    model = with_lora(arch, "int4") if adapter else quantize(tiny_model(arch), "int4")
    expected = logits_of(model, arch)
    export_model(model, tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    plain = getattr(transformers, type(tiny_model(arch)).__name__).from_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(plain, arch), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(logits_of(model, arch), expected)


@pytest.mark.parametrize(
    ("head", "extra"),
    [
        (transformers.AutoModelForSequenceClassification, {"task_type": "SEQ_CLS"}),
        (None, {"modules_to_save": ["lm_head"]}),
        (None, {"modules_to_save": ["embed_tokens", "norm"]}),
        (None, {"trainable_token_indices": list(range(100))}),
    ],
)
def test_merging_and_exporting_keep_the_modules_that_were_trained_whole(head, extra, tmp_path):
    model = peft.get_peft_model(quantize(tiny_model(auto_class=head)), peft.LoraConfig(**extra)).eval()
    for name, parameter in model.named_parameters():
        parameter.data.mul_(-2 if parameter.requires_grad and "lora_" not in name else 1)
    ids = torch.arange(4, 20)[None]
    expected = model(ids).logits
    export_model(model, tmp_path / "plain")
    merge_adapter(model).save_pretrained(tmp_path / "merged")
    for again in (load_model(tmp_path / "plain", "none"), load_model(tmp_path / "merged")):
        torch.testing.assert_close(again(ids).logits, expected, atol=1e-3, rtol=0)
