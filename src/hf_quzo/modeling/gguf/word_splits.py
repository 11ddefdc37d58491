"""The ways in which llama.cpp splits a text into words, by the value of `tokenizer.ggml.pre`."""

import functools

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# A word that is a token is taken whole, whatever the merges say. These vocabularies also begin a text with BOS.
WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "pixtral", "tekken")
# llama.cpp tells capitals from small letters only in ASCII. Any other letter counts as both.
_ASCII_CASES = {
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]": r"[[\p{L}\p{M}]&&[^a-z]]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]": r"[[\p{L}\p{M}]&&[^A-Z]]",
}


@functools.cache
def word_splits() -> dict[str, list[str]]:
    """For each name, the patterns that split a text in turn."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    splits = {}
    for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items():
        for cased, ascii_cased in _ASCII_CASES.items():
            pattern = pattern.replace(cased, ascii_cased)
        splits[name] = [pattern]
    splits["pixtral"] = splits["tekken"]
    for name in ("gpt-2", "phi-2", "mpt", "olmo", "trillion", "granite-docling"):
        splits[name] = [_GPT2]
    for name in ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"):
        splits[name] = [r"\p{N}", _GPT2]
    splits["deepseek-coder"] = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"]
    splits["falcon"] = [r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]"]
    splits["default"] = [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]
    return splits
