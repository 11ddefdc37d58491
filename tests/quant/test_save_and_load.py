import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tiny import ARCHITECTURES, logits_of, save_tiny, tiny_batch, tiny_model

from hf_quzo import QuZOError, load_model, quantize
from hf_quzo.quant import quantized_layers
from hf_quzo.quant.grids import GRIDS


def assert_same_state(one, other):
    first = one.state_dict()
    second = other.state_dict()
    assert first.keys() == second.keys()
    for key in first:
        assert first[key].dtype == second[key].dtype and torch.equal(first[key], second[key]), key


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", GRIDS)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_save_and_load_are_exact(arch, weights, dtype, tmp_path):
    tiny_model(arch).save_pretrained(tmp_path / "float")
    model = load_model(tmp_path / "float", weights, dtype=dtype)
    model.save_pretrained(tmp_path / "saved")
    for again in (load_model(tmp_path / "saved"), type(model).from_pretrained(tmp_path / "saved")):
        assert_same_state(model, again)
        assert torch.equal(logits_of(model, arch), logits_of(again, arch))
        stored = "codes" if weights == "int4" and arch in ("llama", "gpt2") else "weight"
        assert getattr(again.get_output_embeddings(), stored) is getattr(again.get_input_embeddings(), stored)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_streaming_gives_the_codes_of_quantize_and_stays_near_float(arch, tmp_path):
    original = tiny_model(arch)
    expected = logits_of(original, arch)
    streamed = load_model(save_tiny(arch, tmp_path))
    assert_same_state(streamed, quantize(original))
    assert len(quantized_layers(streamed)) >= 8
    assert 0 < (logits_of(streamed, arch) - expected).norm() < 0.03 * expected.norm()


def test_numerics_and_pending_updates_are_saved(tmp_path):
    model = quantize(tiny_model().bfloat16(), "int4", activations="int8")
    layer = model.model.layers[1].mlp.down_proj
    layer.pending_left = torch.randn(64, 3)
    layer.pending_right = torch.randn(3, 128)
    model.save_pretrained(tmp_path)
    again = load_model(tmp_path)
    assert_same_state(model, again)
    assert all(layer.rounds_activations for layer in quantized_layers(again).values())
    assert not any(
        layer.rounds_activations for layer in quantized_layers(load_model(tmp_path, activations="float")).values()
    )


def test_codes_load_under_another_head(tmp_path):
    model = quantize(tiny_model("roberta"), "int4")
    model.save_pretrained(tmp_path)
    classifier = load_model(tmp_path, auto_class=hf.AutoModelForSequenceClassification, num_labels=3)
    assert_same_state(model.roberta.encoder, classifier.roberta.encoder)
    assert type(classifier.classifier.dense) is torch.nn.Linear


FRESH_PROCESS = """
import sys, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
folder = sys.argv[1]
if sys.argv[2] == "first without":
    try:
        AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError:
        print("refused")
import hf_quzo
batch = load_file(folder + "/../batch.safetensors")
expected = batch.pop("logits")
print(torch.equal(AutoModelForCausalLM.from_pretrained(folder)(**batch).logits, expected))
"""


@pytest.mark.parametrize("order", ["first without", "imported before transformers"])
def test_plain_from_pretrained_needs_the_import_and_nothing_more(order, tmp_path):
    model = quantize(tiny_model(), "int4")
    model.save_pretrained(tmp_path / "model")
    save_file(tiny_batch() | {"logits": logits_of(model)}, tmp_path / "batch.safetensors")
    script = FRESH_PROCESS if order == "first without" else "import hf_quzo\n" + FRESH_PROCESS
    run = subprocess.run([sys.executable, "-c", script, tmp_path / "model", order], capture_output=True, text=True)
    assert run.stdout.split() == (["refused", "True"] if order == "first without" else ["True"]), run.stderr


@pytest.fixture
def saved(tmp_path):
    quantize(tiny_model(), "int4").save_pretrained(tmp_path)
    return tmp_path


def test_a_newer_format_is_refused_by_name(saved):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"]["format_version"] += 1
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(QuZOError, match=rf"{saved.name}.*version 2.*Upgrade"):
        load_model(saved)


def test_a_truncated_file_is_refused_by_name(saved):
    weights = saved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(QuZOError, match=r"model\.safetensors is truncated"):
        load_model(saved)


def test_missing_codes_are_never_filled_at_random(saved):
    state = load_file(saved / "model.safetensors")
    del state["model.layers.0.mlp.up_proj.codes"]
    save_file(state, saved / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(QuZOError, match=r"lacks model\.layers\.0\.mlp\.up_proj\.codes"):
        load_model(saved)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"weights": "int8"}, "holds int4 weights"), ({"activations": "int3"}, "Choose one of: auto")],
)
def test_bad_options_name_the_remedy(saved, options, message):
    with pytest.raises(QuZOError, match=message):
        load_model(saved, **options)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(QuZOError, match=r"no config\.json"):
        load_model(tmp_path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("weights", "key"), [(None, "model.norm.weight"), (None, "embed_tokens.weight"), ("int8", "up_proj.scale")]
)
def test_a_weight_that_is_no_number_is_refused(weights, key, value, tmp_path):
    model = quantize(tiny_model(), weights) if weights else tiny_model()
    next(tensor for name, tensor in model.state_dict().items() if name.endswith(key)).view(-1)[3] = value
    model.save_pretrained(tmp_path)
    with pytest.raises(QuZOError, match=f"{key} holds a value that is no number"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_rotary_frequencies_stay_in_float32_however_a_model_comes_to_half_precision(name, tmp_path):
    def frequencies(model):
        return dict(model.model.rotary_emb.named_buffers())

    tiny_model(name).save_pretrained(tmp_path / "float")
    before = quantize(tiny_model(name).bfloat16())
    after = quantize(tiny_model(name)).bfloat16()
    after.save_pretrained(tmp_path / "saved")
    for model in (before, after, load_model(tmp_path / "saved"), load_model(tmp_path / "float", dtype=torch.bfloat16)):
        assert model.dtype == torch.bfloat16
        torch.testing.assert_close(frequencies(model), frequencies(tiny_model(name)), atol=0, rtol=0)
