"""The tokenizer that a GGUF file describes, built so that it gives the tokens that llama.cpp gives."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from hf_quzo.errors import QuZOError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PREFIX = "tokenizer.ggml."
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")  # which also begin with BOS
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


def word_splits() -> dict[str, list[str]]:
    """For each `tokenizer.ggml.pre`, the patterns that split a text in turn."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    default = [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]
    known = {name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()}
    return {"gpt-2": [_GPT2], "smollm": [r"\p{N}", _GPT2], "llama-bpe": known["llama-bpe"], **known, "default": default}


def read_tokenizer(metadata: dict[str, Any]) -> Any:
    own = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if own.get("model") not in ("gpt2", "llama") or "tokens" not in own:
        raise QuZOError(f"The file's tokenizer is {own.get('model')!r}, and hf_quzo reads 'gpt2' and 'llama' ones.")
    tokens = own["tokens"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    core = _byte_level(own, vocabulary) if own["model"] == "gpt2" else _sentencepiece(own, vocabulary)
    kinds = list(zip(tokens, own.get("token_type", ()), strict=False))
    core.add_special_tokens(
        [AddedToken(token, normalized=False) for token, kind in kinds if kind in (CONTROL, UNKNOWN)]
    )
    core.add_tokens([AddedToken(token, normalized=False) for token, kind in kinds if kind == USER_DEFINED])
    keys = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    ids = {name: own.get(f"{key}_token_id", len(tokens)) for name, key in keys.items()}
    special = {name: tokens[index] for name, index in ids.items() if index < len(tokens)}
    template, bos = metadata.get("tokenizer.chat_template"), special.get("bos_token")
    if bos and own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in _WHOLE_WORDS_FIRST):
        core.post_processor = processors.TemplateProcessing(
            single="first $A", special_tokens=[{"id": "first", "ids": [ids["bos_token"]], "tokens": [bos]}]
        )
        if template and "bos_token" not in template and bos not in template:  # llama.cpp adds it to a chat too
            template = "{{- bos_token }}" + template
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, model_input_names=names, **special)


def end_tokens(metadata: dict[str, Any]) -> list[int]:
    """Those at which llama.cpp stops."""
    named = [metadata.get(f"{PREFIX}{name}_token_id") for name in ("eos", "eot", "eom")]
    usual = [index for index, token in enumerate(metadata.get(f"{PREFIX}tokens", ())) if token in _TURN_ENDS]
    return list(dict.fromkeys(index for index in (*named, *usual) if index is not None))


def _byte_level(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (patterns := word_splits().get(pre := own.get("pre", "default"))) is None:
        raise QuZOError(
            f"The file splits words as {pre!r}, which hf_quzo does not know. Tune its transformers checkpoint."
        )
    pairs = [(merge[: (gap := merge.index(" ", 1))], merge[gap + 1 :]) for merge in own.get("merges", ())]
    merges = [pair for pair in pairs if vocabulary.keys() >= {*pair, "".join(pair)}]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(own: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """llama.cpp joins the pair whose token has the best score, which merges in order of score do too."""
    scores = dict(zip(own["tokens"], own.get("scores") or [0.0] * len(own["tokens"]), strict=False))
    core = Tokenizer(models.BPE(vocabulary, generate_merges(vocabulary, scores), byte_fallback=True))
    spaced = own.get("add_space_prefix", True)
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * spaced)
    return core
