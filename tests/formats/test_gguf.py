import json
import shutil
import struct
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers as hf
from gguf_files import write_file
from llama_cpp import log_probs_after, needs_llama_cpp, run, serving
from processes import ROOT
from runs import gain, same, trained, trainer_for
from tiny import logits_of, save_tiny, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer

from hf_quzo import QuZOError, load_model, load_tokenizer, quantize, workflow
from hf_quzo.cli import main
from hf_quzo.formats import export_compressed_tensors, export_gguf, export_gguf_adapter, export_model
from hf_quzo.quant import quantized_layers
from hf_quzo.quant.pending import round_pending
from hf_quzo.quant.randomness import Stream

SIZES = {"num_key_value_heads": 2, "head_dim": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}},
    "mistral": SIZES | {"sliding_window": None},
    "qwen2": SIZES,
    "qwen3": SIZES,
    "gemma3_text": SIZES | {"query_pre_attn_scalar": 64, "sliding_window": 8, "layers": 6},
}
ROWS = [{"text": f"row {n} is {'+' if n % 2 else '#'}", "label": 'say "yes"' if n % 2 else "no"} for n in range(200)]


def byte_tokenizer():
    """With one merge, since llama.cpp refuses a vocabulary without any."""
    plain = tiny_tokenizer()
    core = json.loads(plain.backend_tokenizer.to_str())
    core["model"] |= {"vocab": core["model"]["vocab"] | {"ro": len(plain)}, "merges": [["r", "o"]]}
    backend = Tokenizer.from_str(json.dumps(core))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=plain.chat_template, **plain.special_tokens_map
    )


def some_model(family="llama", weights="int8", recipe=None, **options):
    model = tiny_model(family, width=256, **{"vocab_size": 261} | FAMILIES[family] | options)
    for name, parameter in model.named_parameters():  # so that leaving one out would show
        if parameter.ndim == 1:
            parameter.data += torch.randn(parameter.shape, generator=torch.Generator().manual_seed(len(name))) / 5
    return quantize(model, weights, activations="float", recipe=recipe)


@pytest.fixture(scope="module")
def q4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("q4")
    export_gguf(some_model(weights="int4"), byte_tokenizer(), folder)
    return folder / "model.gguf"


def tensors_of(path):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def metadata_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items() if name != "GGUF.kv_count"}


@pytest.mark.parametrize(("weights", "recipe"), [("int8", None), ("int4", None), ("int4", 1), ("int2", None)])
def test_an_export_has_the_same_codes(weights, recipe, tmp_path):
    model = some_model(weights=weights, recipe=recipe)
    notes = export_gguf(model, byte_tokenizer(), tmp_path)
    again = load_model(tmp_path, activations="float")
    for name, layer in quantized_layers(model).items():
        rows = slice(0, layer.out_features)
        other = quantized_layers(again)[name]
        assert torch.equal(layer.matrix.read(rows).flatten(), other.matrix.read(rows).flatten())
    exact = (weights, recipe) == ("int4", None)
    assert bool(notes) != exact
    torch.testing.assert_close(logits_of(again), logits_of(model), atol=1e-4 if exact else 0.05, rtol=0)


@pytest.mark.parametrize(("weights", "recipe"), [("int8", None), ("int4", None), ("int4", 1)])
def test_compressed_tensors_load_through_transformers_with_8_bits_where_4_would_not_do(weights, recipe, tmp_path):
    model = some_model(weights=weights, recipe=recipe)
    notes = export_compressed_tensors(model, tmp_path)
    error = (logits_of(hf.AutoModelForCausalLM.from_pretrained(tmp_path)) - logits_of(model)).norm()
    assert bool(notes) == (recipe == 1)
    assert error < (0.05 if notes else 0.01) * logits_of(model).norm()


@pytest.mark.parametrize(
    ("file", "cause"),
    [({"kind": "Q5_1"}, "cannot load Q5_1"), ({"frozen": ["blk.0.attn_v.weight"]}, "joins .*v_proj to .*q_proj")],
)
def test_compressed_tensors_that_vllm_would_not_load_are_refused(file, cause, tmp_path):
    with pytest.raises(QuZOError, match=cause):
        export_compressed_tensors(load_model(write_file(tmp_path / "x.gguf", **file)), tmp_path / "out")


def test_no_export_holds_a_local_path(tmp_path):
    model = load_model(save_tiny("llama", tmp_path / "private-folder"), "int4")
    export_model(model, tmp_path / "a")
    export_compressed_tensors(model, tmp_path / "b")
    export_gguf(model, load_tokenizer(tmp_path / "private-folder"), tmp_path / "c")
    adapted = peft.get_peft_model(load_model(tmp_path / "c"), peft.LoraConfig(target_modules=["q_proj"]))
    export_gguf_adapter(adapted, load_tokenizer(tmp_path / "c"), tmp_path / "d")
    files = list(tmp_path.glob("[abcd]/*"))
    assert len(files) >= 8
    assert not [path for path in files if tmp_path.name.encode() in path.read_bytes()]


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_computes_what_we_do_on_a_mix_of_types_and_so_does_the_original(family, tmp_path):
    model = some_model(family)
    ids = list(range(40, 70))
    export_gguf(model, byte_tokenizer(), tmp_path)
    torch.testing.assert_close(
        logits_of(load_model(tmp_path, activations="float")), logits_of(model), atol=0.05, rtol=0
    )
    kinds = {"attn_q": "q5_k", "attn_k": "q5_0", "attn_v": "q5_1", "ffn_up": "q4_0", "ffn_gate": "q3_k"}
    kinds |= {"0.attn_output": "iq3_s", "1.attn_output": "iq4_xs"}
    mix = [part for name, kind in kinds.items() for part in ("--tensor-type", f"{name}={kind}")]
    run("llama-quantize", "--allow-requantize", *mix, tmp_path / "model.gguf", tmp_path / "mix.gguf", "Q4_K_M", 1)
    mixed = load_model(tmp_path / "mix.gguf")
    assert {layer.grid.name for layer in quantized_layers(mixed).values()} >= {
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "Q5_0",
        "Q5_1",
        "Q4_0",
        "Q3_K",
    }
    trained(tmp_path / "run", model=mixed, max_steps=2).save_model()
    with serving(tmp_path / "run/model.gguf") as ask:
        top = ask("/completion", prompt=ids, n_predict=1, n_probs=40, grammar="root ::= <[40]>")
    theirs = {item["id"]: item["logprob"] for item in top["completion_probabilities"][0]["top_logprobs"]}
    ours = mixed(torch.tensor([ids])).logits[0, -1].log_softmax(0)[list(theirs)]
    assert (ours - torch.tensor(list(theirs.values()))).abs().mean() < 0.1


def test_without_a_step_the_file_comes_back_byte_for_byte(q4, tmp_path):
    load_model(q4).save_pretrained(tmp_path)
    assert (tmp_path / "model.gguf").read_bytes() == q4.read_bytes()


def test_a_run_gives_the_same_kind_of_file_which_is_enough_by_itself(q4, tmp_path):
    original = q4.read_bytes()
    out = tmp_path / "out"
    results = workflow.train(q4, ROWS, out, max_steps=16, template='"""{{.}} {text} ->', quiet=True)
    before = tensors_of(q4)
    after = tensors_of(out / "model.gguf")
    assert [(name, kind) for name, (kind, _) in before.items()] == [(name, kind) for name, (kind, _) in after.items()]
    changed = {name for name in before if before[name] != after[name]}
    assert changed
    assert {f"{name}.lora_a" for name in changed} <= tensors_of(out / "adapter.gguf").keys()
    assert all(name.startswith("blk.") and "norm" not in name for name in changed)
    assert metadata_of(out / "model.gguf").keys() - {"quzo.task"} == metadata_of(q4).keys()
    assert q4.read_bytes() == original
    alone = shutil.copy(out / "model.gguf", tmp_path / "sha256-blob")
    assert workflow.evaluate(alone, ROWS[:20], quiet=True)["accuracy"] == results["after"]["accuracy"] == 1
    assert [row["prediction"] for row in workflow.predict(alone, ROWS[:2], quiet=True)] == ["no", 'say "yes"']
    assert workflow.estimate(alone, quiet=True)["peak_memory_bytes"] > q4.stat().st_size
    with pytest.raises(QuZOError, match="an input of this run"):
        workflow.train(out / "model.gguf", ROWS, out, overwrite=True)


@needs_llama_cpp
def test_llama_cpp_gives_a_tuned_classifiers_labels(q4, tmp_path):
    workflow.train(q4, ROWS, tmp_path, max_steps=16, template="{text} ->", quiet=True)
    request = json.loads((tmp_path / "request.json").read_text())
    with serving(tmp_path / "model.gguf") as ask:
        for row in ROWS[:6]:
            prompt = request["prompt"].replace("<text>", row["text"])
            assert ask("/completion", **request | {"prompt": prompt})["content"].strip() == row["label"]


def test_a_checkpoint_resumes_bit_identically_and_opens_with_its_pending_updates(q4, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 8}
    unbroken = trained(tmp_path, model=str(q4), **saving)
    again = trainer_for(tmp_path / "b", model=str(q4), **saving)
    again.train(str(tmp_path / "checkpoint-3"))
    assert same(unbroken.model, again.model)
    assert any("pending" in name for name in load_model(tmp_path / "checkpoint-3").state_dict())


@pytest.mark.parametrize(
    "how",
    [{"estimator": "qrge2", "max_steps": 30}, {"with_": {"peft_config": peft.LoraConfig(target_modules="all-linear")}}],
)
def test_other_ways_of_tuning_work_on_a_file(how, q4, tmp_path):
    trainer = trainer_for(tmp_path, model=str(q4), **how)
    assert gain(trainer) > 0.1
    trainer.save_model()
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(trainer.model))


@needs_llama_cpp
def test_a_split_file_opens_whole_or_names_its_missing_part(q4, tmp_path):
    run("llama-gguf-split", "--split-max-tensors", 8, q4, tmp_path / "m")
    first, second, _ = sorted(tmp_path.iterdir())
    load_model(first).save_pretrained(tmp_path / "out")
    assert tensors_of(tmp_path / "out/model.gguf") == tensors_of(q4)
    with pytest.raises(QuZOError, match="Give the first"):
        load_model(second)
    second.unlink()
    with pytest.raises(QuZOError, match=f"{second.name} is missing"):
        load_model(first)


def after(key, skipped, value):
    def damage(data):
        start = data.index(key) + len(key) + skipped
        return data[:start] + value + data[start + len(value) :]

    return damage


HUGE = struct.pack("<Q", 2**60)
DAMAGE = {
    "a pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
    "empty": (lambda data: b"", "not a GGUF"),
    "cut in the opening": (lambda data: data[:10], "truncated or damaged"),
    "cut in the header": (lambda data: data[:1500], "truncated or damaged"),
    "cut in the tensors": (lambda data: data[:-2000], "truncated or damaged"),
    "tensor count": (after(b"GGUF", 4, HUGE), "claims"),
    "key length": (after(b"GGUF", 20, HUGE), "truncated or damaged"),
    "list length": (after(b"ggml.tokens", 8, HUGE), "claims"),
    "token length": (after(b"ggml.tokens", 16, HUGE), "truncated or damaged"),
    "tensor shape": (after(b"token_embd.weight", 4, HUGE), "truncated or damaged"),
    "blocks": (after(b"block_count", 4, HUGE[4:]), "sizes"),
    "width": (after(b"feed_forward_length", 4, b"\x20\x00"), "in the shape"),
    "scales": (lambda data: data[:-8000] + b"\xff" * 4000 + data[-4000:], "no number"),
    "architecture": (after(b"general.architecture", 12, b"mamba"), "architecture 'mamba'"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_or_foreign_file_is_refused_with_the_cause(how, q4, tmp_path):
    (tmp_path / "x.gguf").write_bytes(DAMAGE[how][0](q4.read_bytes()))
    with pytest.raises(QuZOError, match=DAMAGE[how][1]):
        load_model(tmp_path / "x.gguf")


@pytest.mark.parametrize(("kind", "message"), [("adapter", "only an adapter"), ("mmproj", "vision projector")])
def test_a_file_that_is_no_language_model_ends_in_one_line(kind, message, tmp_path, capsys):
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    writer.add_type(kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    data = Path(__file__).parents[2] / "examples/data/tickets.csv"
    assert main(["train", "--model", str(tmp_path / "x.gguf"), "--data", str(data), "--dry_run"]) == 2
    assert message in capsys.readouterr().err


def test_an_adapter_is_exported_with_the_chat_template_that_it_was_tuned_on(q4, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.utils.save_and_load.check_file_exists_on_hf_hub", lambda *_: pytest.fail("asked the Hub"))
    template = ROOT / "examples/chatml_tools.jinja"
    chats = [{"instruction": f"Say {n}", "output": "no"} for n in range(9)]
    options = {"peft": "lora", "chat_template": template, "max_steps": 2, "max_new_tokens": 2, "quiet": True}
    workflow.train(q4, chats, tmp_path / "out", **options)
    workflow.export(tmp_path / "out", tmp_path / "file", format="gguf", quiet=True)
    assert load_tokenizer(str(tmp_path / "file/model.gguf")).chat_template == template.read_text()


def test_a_float_model_is_exported_as_it_is(tmp_path):
    model = tiny_model()
    export_gguf(model, byte_tokenizer(), tmp_path)
    stored = tensors_of(tmp_path / "model.gguf")["blk.0.ffn_down.weight"]
    assert stored[1] == model.model.layers[0].mlp.down_proj.weight.detach().numpy().tobytes()


@needs_llama_cpp
def test_a_runs_factors_lie_beside_its_file_as_an_adapter_for_the_input(tmp_path):
    base = write_file(tmp_path / "base.gguf", kind="Q4_0")
    ids = list(range(40, 70))
    model = load_model(base, activations="float")
    untuned = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).detach()
    layer = model.model.layers[1].self_attn.q_proj
    layer.pending_left = Stream("left").normal((64, 4)) / 2
    layer.pending_right = Stream("right").normal((4, 64)) / 2
    unrounded = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).detach()
    round_pending(layer, None, Stream())
    model.save_pretrained(tmp_path / "out")
    with serving(base, "--lora", tmp_path / "out/adapter.gguf") as ask:
        theirs = log_probs_after(ask, ids, len(untuned))
    assert (theirs - unrounded).std() < 0.2 * (untuned - unrounded).std()
    layer.pending_left = torch.ones(64, 1)
    layer.pending_right = torch.ones(1, 64)
    round_pending(layer, None, Stream())  # the first factors no longer tell the whole change
    model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out/adapter.gguf").exists()
