"""A transformers tokenizer as the metadata of a GGUF file."""

import json
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.gguf import vocabulary
from hf_quzo.modeling.gguf.templates import BOS_PREFIX
from hf_quzo.modeling.gguf.vocabulary import Vocabulary

# Two tokenizers that agree on this split words, digits, spaces and other scripts alike.
_SAMPLE = "Hello WORLD'S we'll pay $12345.67 (or 8%)...\n\n\tdef camelCase(x):\r\n    return x/2  # naïve 日本語 😀 \n"
_SPLITS = ("gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "gpt-4o")
_SPECIAL = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SPACE_SIGN = "▁"


def vocabulary_metadata(tokenizer: Any, size: int) -> dict[str, Any]:
    """Of the ways in which a file can describe it, the first that gives the tokenizer's own tokens."""
    core = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [merge if isinstance(merge, list) else merge.split(" ") for merge in core.get("merges", ())]
    ranks = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
    is_sentencepiece = bool(core.get("byte_fallback"))
    tokens, kinds = _tokens_and_types(tokenizer, size, ranks if is_sentencepiece else None)
    own: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    own["add_bos_token"] = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    for key, name in _SPECIAL.items():
        if (index := getattr(tokenizer, f"{name}_token_id")) is not None:
            own[f"{key}_token_id"] = index
    ways: list[dict[str, Any]]
    if is_sentencepiece:
        own |= {"model": "llama", "scores": [ranks.get(token, -1e9) for token in tokens]}
        ways = [{"add_space_prefix": adds_space} for adds_space in (True, False)]
    else:
        own |= {"model": "gpt2", "merges": [" ".join(pair) for pair in merges]}
        ways = [{"pre": name} for name in _SPLITS]
    for way in ways if core["type"] == "BPE" else ():
        metadata = {vocabulary.PREFIX + key: value for key, value in (own | way).items()}
        if Vocabulary(metadata, size).tokenizer().encode(_SAMPLE) == tokenizer.encode(_SAMPLE):
            if isinstance(tokenizer.chat_template, str):
                metadata[vocabulary.CHAT_TEMPLATE] = tokenizer.chat_template.removeprefix(BOS_PREFIX)
            return metadata
    raise QuZOError("GGUF cannot describe this model's tokenizer so that it gives the same tokens. Use --format float.")


def _tokens_and_types(tokenizer: Any, size: int, merged: dict[str, float] | None) -> tuple[list[str], list[int]]:
    """`merged` holds the tokens that merges make, and is given for a SentencePiece vocabulary alone."""
    added = tokenizer.added_tokens_decoder
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [vocabulary.UNUSED] * size
    for token, index in tokenizer.get_vocab().items():
        if index >= size:  # such as an image's token, in the text half of a model
            continue
        kind = vocabulary.NORMAL
        if merged is not None and token.startswith("<0x") and len(token) == 6:
            kind = vocabulary.BYTE
        elif index in added and added[index].special:
            kind = vocabulary.CONTROL
        elif index in added and (merged is None or _SPACE_SIGN not in token):
            kind = vocabulary.USER_DEFINED
        elif index in added and token not in (merged or ()):
            # llama.cpp reads the sign as a space only in a normal token. One of the user's is taken letter for letter.
            kind = vocabulary.USER_DEFINED
            token = token.replace(_SPACE_SIGN, " ")
        tokens[index] = token
        kinds[index] = kind
    return tokens, kinds
