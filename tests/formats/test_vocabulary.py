"""A file's tokens and stops, against llama.cpp's."""

import json

import pytest
import transformers as hf
from gguf_files import CHATML, TOKENIZER, TOKENS, write_file
from llama_cpp import needs_llama_cpp, serving
from runs import trained
from tiny import tiny_model
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from hf_quzo import QuZOError, load_model, load_tokenizer
from hf_quzo.formats import export_gguf
from hf_quzo.gguf_file import GGUFFile

TEXT = "We'LL pay  $12345.67 (or 8%)...\n\n\tdef camelCase(x):\r\n    return x/2 # naïveÉté ПриветМир 日本語 \n"
CHAT = [{"role": "user", "content": "a row"}]


def with_tokenizer(folder, **own):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items() if key != "template"}
    metadata["tokenizer.chat_template"] = own.get("template", CHATML)
    size = len(own.get("tokens") or TOKENS)
    return write_file(folder / "x.gguf", metadata=metadata, tensors={"token_embd.weight": (size, 64)})


def their_tokens(path, text):
    with serving(path) as ask:
        return ask("/tokenize", content=text, add_special=True)["tokens"]


def learnt_from_the_text(core, **options):
    """Its merges cross every border between words, so that a wrong split shows."""
    core.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    return json.loads(core.to_str())


@needs_llama_cpp
@pytest.mark.parametrize("pre", [None, "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "lfm2", "refact"])
def test_words_are_split_as_llama_cpp_splits_them(pre, tmp_path, caplog):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learnt = learnt_from_the_text(core, special_tokens=TOKENS[:3])["model"]
    merges = [" ".join(pair) for pair in learnt["merges"]]
    tokens = list(learnt["vocab"])
    kinds = [3] * 3 + [1] * (len(tokens) - 3)
    path = with_tokenizer(tmp_path, pre=pre, tokens=tokens, token_type=kinds, merges=merges, add_bos_token=None)
    assert load_tokenizer(path).encode(TEXT) == their_tokens(path, TEXT)
    assert ("default rule" in caplog.text) == (pre is None)


@needs_llama_cpp
@pytest.mark.parametrize("adds_space", [True, False], ids=["Llama 2", "Gemma"])
def test_an_exported_sentencepiece_vocabulary_gives_llama_cpp_the_same_tokens_and_text(adds_space, tmp_path):
    core = Tokenizer(models.BPE(byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if adds_space else []
    core.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    first = [*TOKENS[:3], *(f"<0x{n:02X}>" for n in range(256))]
    words = ["The", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"] + ["  "] * 9
    core.train_from_iterator(words, trainers.BpeTrainer(vocab_size=320, special_tokens=first, show_progress=False))
    described = json.loads(core.to_str())
    described["added_tokens"] = described["added_tokens"][:3]
    backend = Tokenizer.from_str(json.dumps(described))
    backend.add_tokens([AddedToken("▁▁", normalized=False)])
    original = hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    export_gguf(tiny_model(vocab_size=330), original, tmp_path)
    text = "The quick brown fox  jumps over the lazy dog.\n  Naïve 日本 12 </s> and then the end"
    with serving(tmp_path / "model.gguf") as ask:
        theirs = ask("/tokenize", content=text, add_special=True)["tokens"]
        assert "▁" not in ask("/detokenize", tokens=theirs)["content"]
    assert original.convert_tokens_to_ids("▁▁") in theirs
    assert load_tokenizer(tmp_path).encode(text) == original.encode(text) == theirs


@needs_llama_cpp
def test_a_marker_that_is_stored_as_a_plain_token_stays_whole_where_llama_cpp_keeps_it_so(tmp_path):
    path = with_tokenizer(tmp_path, token_type=[1] * len(TOKENS))
    text = "<|im_start|>a row<|im_end|>"
    ours = load_tokenizer(path).encode(text)
    assert ours == their_tokens(path, text)
    assert ours[-1] == TOKENS.index("<|im_end|>")


@needs_llama_cpp
def test_a_tuned_file_stops_at_the_end_token_that_its_template_writes(tmp_path):
    path = with_tokenizer(tmp_path, template=CHATML.replace("<|im_end|>", "<|fin|>"))
    trained(tmp_path / "out", model=str(path), max_steps=1).save_model()
    end = TOKENS.index("<|fin|>")
    assert end in load_model(tmp_path / "out").generation_config.eos_token_id
    with serving(tmp_path / "out/model.gguf") as ask:
        assert ask("/completion", prompt="a", n_predict=5, logit_bias=[[end, 100]])["stop_type"] == "eos"


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML, "{# no bos_token #}" + CHATML])
def test_a_chat_begins_with_one_bos_and_the_template_keeps_its_bytes(template, tmp_path):
    path = with_tokenizer(tmp_path, add_bos_token=True, template=template)
    tokenizer = load_tokenizer(path)
    assert tokenizer.apply_chat_template(CHAT)["input_ids"][:2] == [0, TOKENS.index("<|im_start|>")]
    export_gguf(load_model(path), tokenizer, tmp_path / "out")
    assert (tmp_path / "out/model.gguf").read_bytes() == path.read_bytes()


def test_llama_3_without_a_rule_for_words_gets_its_own_and_the_result_says_so(tmp_path):
    tokens = ["<|begin_of_text|>", "<|start_header_id|>", *TOKENS[2:]]
    path = with_tokenizer(tmp_path, tokens=tokens, pre=None, add_bos_token=None)
    assert load_tokenizer(path).encode("a")[0] == 0
    trained(tmp_path / "out", model=str(path), max_steps=1).save_model()
    assert GGUFFile(tmp_path / "out/model.gguf").metadata["tokenizer.ggml.pre"] == "llama-bpe"


@pytest.mark.parametrize(
    "own",
    [
        {"tokens": [1, 2, 3]},
        {"merges": ["ro"]},
        {"token_type": TOKENIZER["tokenizer.ggml.token_type"][:9]},
        {"pre": 3},
        {"add_eos_token": True},
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused_by_its_key(own, tmp_path):
    with pytest.raises(QuZOError, match=f"tokenizer.ggml.{next(iter(own))}"):
        load_tokenizer(with_tokenizer(tmp_path, **own))
