"""Every architecture that opens, against real llama.cpp, and the metadata that is applied or refused."""

import math

import numpy as np
import peft
import pytest
import torch
import what_opens
from gguf_files import CASES, TOKENS, WIDTH, write_file
from llama_cpp import log_probs_after, needs_llama_cpp, serving
from runs import gain, trainer_for

from hf_quzo import QuZOError, export_model, load_model, merge_adapter, workflow
from hf_quzo.cli import main
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling.gguf.architectures import ARCHITECTURES
from hf_quzo.modeling.loading import load_config

IDS = torch.randint(4, 260, (300,), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def log_probs(model):
    return model(IDS[None]).logits[0].float().log_softmax(-1)


def test_every_architecture_has_a_case():
    assert {architecture for architecture, *_ in CASES.values()} == ARCHITECTURES.keys()


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_the_same_on_short_and_long_inputs(case, tmp_path):
    """It gets the same weights in float, where it does not round its activations."""
    ours = log_probs(load_model(write_file(tmp_path / "ours.gguf", case), activations="float"))
    with serving(
        write_file(tmp_path / "theirs.gguf", case, kind="F32"), "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    ) as ask:
        for length in (5, 140, 300):
            theirs = log_probs_after(ask, IDS[:length].tolist(), len(TOKENS))
            assert (ours[length - 1] - theirs).std() < 0.005 * theirs.std()


@pytest.mark.parametrize("case", ["mixtral", "qwen35moe", "gemma4", "gpt-oss", "granite", "lfm2", "mistral3", "phi3"])
def test_a_file_is_tuned_and_comes_back(case, tmp_path):
    path = write_file(tmp_path / "in.gguf", case)
    load_model(path).save_pretrained(tmp_path / "untouched")
    assert (tmp_path / "untouched/model.gguf").read_bytes() == path.read_bytes()
    trainer = trainer_for(tmp_path / "run", model=str(path), max_steps=6)
    assert gain(trainer) > 0
    trainer.save_model()
    assert torch.equal(log_probs(load_model(tmp_path / "run")), log_probs(trainer.model))


@pytest.mark.parametrize("case", ["llama", "mixtral", "gemma4", "gpt-oss", "phi3"])
def test_a_file_is_exported_as_a_float_model(case, tmp_path):
    model = load_model(write_file(tmp_path / "in.gguf", case), activations="float")
    export_model(model, tmp_path / "out")
    torch.testing.assert_close(log_probs(load_model(tmp_path / "out", "none")), log_probs(model), atol=1e-3, rtol=0)


def test_rotary_frequencies_stay_float32_in_a_half_precision_model(tmp_path):
    path = write_file(tmp_path / "x.gguf")
    half = load_model(path, dtype="bfloat16")
    assert half.dtype == torch.bfloat16
    assert torch.equal(half.model.rotary_emb.inv_freq, load_model(path).model.rotary_emb.inv_freq)


def test_tensors_of_other_types_stay_at_their_size_and_come_back(tmp_path):
    frozen = ("token_embd.weight", "blk.0.attn_q.weight", "blk.3.ffn_up.weight")
    path = write_file(tmp_path / "x.gguf", frozen=frozen)
    model = load_model(path, activations="float")
    held = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    assert sum(held.values()) == load_config(str(path)).quantization_config["file_bytes"] < path.stat().st_size
    plain = load_model(write_file(tmp_path / "plain.gguf"), activations="float")
    torch.testing.assert_close(log_probs(model), log_probs(plain), atol=0.01, rtol=0)
    trainer = trainer_for(tmp_path / "run", model=model, max_steps=6)
    assert gain(trainer) > 0
    trainer.save_model()
    saved = GGUFFile(tmp_path / "run/model.gguf").tensors
    assert all(np.array_equal(saved[key].read(), GGUFFile(path).tensors[key].read()) for key in frozen)


def test_layers_of_other_types_are_tuned_by_an_adapter(tmp_path):
    frozen = [f"blk.{index}.ffn_down.weight" for index in range(4)]
    path = write_file(tmp_path / "x.gguf", frozen=frozen)
    lora = peft.LoraConfig(target_modules=["down_proj"])
    trainer = trainer_for(tmp_path / "run", model=str(path), max_steps=6, with_={"peft_config": lora})
    assert gain(trainer) > 0
    with pytest.raises(QuZOError, match=r"type F16.*gguf-lora"):
        merge_adapter(trainer.model)


def test_a_file_that_is_mostly_frozen_gets_an_adapter_by_default(tmp_path):
    frozen = [f"blk.{index}.ffn_{part}.weight" for index in range(4) for part in ("gate", "up", "down")]
    rows = [{"text": f"row {n}", "label": "yes" if n % 2 else "no"} for n in range(12)]
    workflow.train(write_file(tmp_path / "x.gguf", frozen=frozen), rows, tmp_path / "out", max_steps=1, quiet=True)
    workflow.export(tmp_path / "out", tmp_path / "small", format="gguf-lora", quiet=True)
    assert "blk.3.ffn_down.weight.lora_b" in GGUFFile(tmp_path / "small/adapter.gguf").tensors


def test_ollamas_names_and_vision_tensors_open_and_come_back(tmp_path):
    usual = {"rope.freq_base": 300.0, "rope.freq_base_swa": 20.0, "attention.layer_norm_rms_epsilon": 1e-6}
    ollamas = dict.fromkeys(usual) | {"rope.global.freq_base": 300.0, "rope.local.freq_base": 20.0}
    vision = {"v.blk.0.mlp.fc1.weight": (8, 32), "mm.mm_soft_emb_norm.weight": (8,)}
    path = write_file(tmp_path / "a.gguf", "gemma3", ollamas | {"vision.block_count": 1}, tensors=vision)
    model = load_model(path)
    assert torch.equal(log_probs(model), log_probs(load_model(write_file(tmp_path / "b.gguf", "gemma3", usual))))
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/model.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.head_count_kv", 0),
        ("attention.head_count_kv", [2, 2]),
        ("attention.head_count", 3),
        ("attention.head_count", "four"),
        ("attention.value_length", 8),
        ("attention.layer_norm_rms_epsilon", math.nan),
        ("attention.layer_norm_rms_epsilon", None),
        ("attention.causal", False),
        ("attention.max_alibi_bias", 8.0),
        ("context_length", 0),
        ("embedding_length", 2.5),
        ("feed_forward_length", [96, 96, 96, 32]),
        ("final_logit_softcapping", 30.0),
        ("pooling_type", 1),
        ("rope.dimension_count", 8),
        ("rope.freq_base", -1.0),
        ("rope.scaling.factor", math.inf),
        ("rope.scaling.type", "spiral"),
    ],
)
def test_metadata_that_cannot_be_applied_is_one_line_that_names_the_key(key, value, tmp_path, capsys):
    path = write_file(tmp_path / "x.gguf", keys={key: value})
    assert main(["estimate", "--model", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"llama.{key}" in line


@pytest.mark.parametrize("key", ["output_norm.weight", "blk.1.attn_q.bias", "rope_freqs.weight"])
def test_a_value_that_is_no_number_is_refused(key, tmp_path):
    values = np.ones(8 if key.startswith("rope") else WIDTH, np.float32)
    values[3] = np.nan
    with pytest.raises(QuZOError, match=r"damaged.*number"):
        load_model(write_file(tmp_path / "x.gguf", "qwen2", {"rope.scaling.type": "none"}, tensors={key: values}))


def test_the_manual_lists_what_opens():
    assert what_opens.PAGE.read_text(encoding="utf-8") == what_opens.current_page()
