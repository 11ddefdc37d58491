import peft
import pytest
import torch
from runs import gain, rows, trainer_for
from safetensors.torch import save_file
from tiny import logits_of, save_tiny, tiny_model

from hf_quzo import export_model, load_model, quantize
from hf_quzo.modeling import calibration, packing, plugin
from hf_quzo.modeling.recipes import quantize_modules
from hf_quzo.quant import compensation
from hf_quzo.quant.fitting import fit_codes, stored_grid
from hf_quzo.quant.randomness import Stream

EXPERTS = {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def test_searched_scales_beat_quantos_groups_and_compensation_beats_both():
    weight = Stream("w").normal((64, 256)) * (1 + 3 * Stream("columns").uniform((256,)) ** 8)
    seen, unseen = (Stream("x").normal((2000, 40)) @ Stream("basis").normal((40, 256))).split(1000)
    fits = [fit_codes(weight, stored_grid(grid), x) for grid, x in [("int4", None), ("Q4_1", None), ("Q4_1", seen)]]
    old, searched, compensated = (float((unseen @ (codes.dequantize() - weight).T).norm()) for codes in fits)
    assert compensated < 0.6 * searched < 0.6 * 0.8 * old


def test_a_wide_layer_is_fitted_in_parts_whose_errors_still_cancel(monkeypatch):
    weight = Stream("w").normal((64, 352))
    grid = stored_grid("Q4_1")
    seen, unseen = (Stream("x").normal((2000, 20)) @ Stream("basis").normal((20, 352))).split(1000)
    monkeypatch.setattr(compensation, "WIDEST_FIT", 150)
    plain, parted = (fit_codes(weight, grid, x).dequantize() for x in (None, seen))
    assert torch.equal(parted[:, 256:], fit_codes(weight[:, 256:], grid, seen[:, 256:]).dequantize())
    assert (unseen @ (parted - weight).T).norm() < 0.6 * (unseen @ (plain - weight).T).norm()


def test_a_tall_layer_gets_the_same_codes_in_parts(monkeypatch):
    weight = Stream("w").normal((200, 64))
    seen = Stream("x").normal((100, 20)) @ Stream("basis").normal((20, 64))
    whole = fit_codes(weight, stored_grid("Q4_1"), seen)
    monkeypatch.setattr(compensation, "WIDEST_FIT", 64)
    assert (fit_codes(weight, whole.grid, seen).data == whole.data).float().mean() > 0.99


@pytest.mark.parametrize(
    ("arch", "weights"), [("llama", "int4"), ("gpt2", "int4"), ("mixtral", "int8"), ("qwen3_moe", "int4")]
)
def test_nearly_all_is_integer_whether_loaded_or_converted_and_it_survives_saving(arch, weights, tmp_path):
    options = {"mixtral": {"num_key_value_heads": 2}, "qwen3_moe": EXPERTS, "gpt2": {"n_positions": 16}}.get(arch, {})
    original = tiny_model(arch, **options)
    size = original.num_parameters()
    expected = logits_of(original)
    original.save_pretrained(tmp_path / "float")
    model = load_model(tmp_path / "float", weights)
    assert torch.equal(logits_of(model), logits_of(quantize(original, weights)))
    assert sum(parameter.numel() for parameter in model.parameters()) < 0.1 * size
    assert (logits_of(model) - expected).norm() < 0.5 * expected.norm()
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(load_model(tmp_path / "saved")), logits_of(model))
    export_model(model, tmp_path / "plain")
    torch.testing.assert_close(logits_of(load_model(tmp_path / "plain", "none")), logits_of(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "both, apart", "untied"])
def test_the_vocabulary_is_quantized_as_it_arrives_and_tied_as_in_float(stored, tmp_path, monkeypatch):
    original = tiny_model("llama", tie_word_embeddings=stored != "untied")
    original.save_pretrained(tmp_path)
    state = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    state.pop({"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(stored), None)
    if stored == "both, apart":
        state["lm_head.weight"] = state["lm_head.weight"].flip(0)
    save_file(state, tmp_path / "model.safetensors")
    expected = quantize(load_model(tmp_path, "none"), "int4")
    held = []

    def note_floats(model, *arguments):
        held.extend(parameter.untyped_storage().nbytes() for parameter in model.parameters() if parameter.ndim > 1)
        quantize_modules(model, *arguments)

    monkeypatch.setattr(plugin, "quantize_modules", note_floats)
    model = load_model(tmp_path, "int4")
    assert set(held) == {4 * original.config.hidden_size}
    assert torch.equal(logits_of(model), logits_of(expected))
    assert (model.lm_head.codes is model.model.embed_tokens.codes) == (stored in ("embedding", "head", "both"))


def test_a_vocabulary_of_another_size_is_made_afresh_on_request(tmp_path):
    model = load_model(save_tiny("llama", tmp_path), "int4", vocab_size=300, ignore_mismatched_sizes=True)
    assert logits_of(model).shape[-1] == 300
    assert logits_of(model).std(-1).min() > 0


def test_a_trainer_calibrates_the_model_that_it_quantizes(tmp_path):
    base = save_tiny("llama", tmp_path / "base")
    ids = torch.tensor([row["input_ids"] for row in rows()[::2]])
    models = [
        load_model(base, "none"),
        load_model(base, "int4"),
        trainer_for(tmp_path, model=base, weights="int4").model,
    ]
    exact, plain, calibrated = (model(ids).logits.detach() for model in models)
    assert (calibrated - exact).norm() < 0.6 * (plain - exact).norm()


@pytest.mark.parametrize(("arch", "shared"), [("llama", 3), ("gpt2", 3), ("roberta", 0), ("t5", 0)])
def test_calibration_counts_a_shared_start_once_for_each_row(arch, shared, tmp_path, monkeypatch):
    base = save_tiny(arch, tmp_path)
    tails = Stream(0, "tails").permutation(200).view(20, 10).tolist()
    sample = [[5, 6, 7, *tail[: 1 + index % 9]] for index, tail in enumerate(tails)]
    grams = []

    def note_inputs(weight, grid, inputs):
        grams.append((len(inputs), inputs.T @ inputs))
        return fit_codes(weight, grid)

    monkeypatch.setattr(calibration, "fit_codes", note_inputs)
    load_model(base, "int4", activations="float", calibration=sample)
    packed = grams
    grams = []
    monkeypatch.setattr(packing, "CAUSAL_FAMILIES", ())
    monkeypatch.setattr(packing, "ENCODER_FAMILIES", ())
    load_model(base, "int4", activations="float", calibration=sample)
    assert packed
    for (fewer, gram), (tokens, expected) in zip(packed, grams, strict=True):
        assert (fewer, tokens) == (tokens - shared * 19, sum(map(len, sample)))
        assert (gram - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("resized", [False, True])
def test_tokens_can_still_be_added_and_trained_on_int4(resized, tmp_path):
    model = load_model(save_tiny("llama", tmp_path / "base"), "int4")
    before = logits_of(model)
    if resized:
        model.resize_token_embeddings(300)
        torch.testing.assert_close(logits_of(model)[..., :260], before)
    lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"])
    trainer = trainer_for(tmp_path / "run", model=model, with_={"peft_config": lora}, max_steps=2)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(logits_of(load_model(tmp_path / "run")), logits_of(trainer.model))


@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(target_modules="all-linear")])
def test_a_run_on_the_first_recipe_resumes_on_a_model_that_is_quantized_afresh(adapter, tmp_path):
    base = save_tiny("llama", tmp_path / "base")
    saving = {"save_strategy": "steps", "save_steps": 3, "with_": {"peft_config": adapter}}
    unbroken = trainer_for(tmp_path / "a", model=load_model(base, "int4", recipe=1), **saving)
    assert gain(unbroken) > 0
    again = trainer_for(tmp_path / "b", model=base, weights="int4", **saving)
    again.train(str(tmp_path / "a/checkpoint-3"))
    again.save_model()
    assert torch.equal(logits_of(load_model(tmp_path / "b")), logits_of(unbroken.model))
