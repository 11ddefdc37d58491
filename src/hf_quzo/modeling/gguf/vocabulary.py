"""The vocabulary that a GGUF file describes, with a tokenizer that gives the tokens that llama.cpp gives."""

import logging
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.gguf.templates import ChatTokens, with_bos
from hf_quzo.modeling.gguf.word_splits import WHOLE_WORDS_FIRST, word_splits

logger = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PREFIX = "tokenizer.ggml."
CHAT_TEMPLATE = "tokenizer.chat_template"
MODELS = ("gpt2", "llama", "gemma4")
# llama.cpp knows these by their text, whatever type the file gives them. It keeps them whole, and stops at the first.
_STOPS = frozenset(
    (
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>"),
        *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
        *("<end_of_utterance>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    )
)
_MARKERS = frozenset(
    (
        *("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"),
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    )
)
_LISTS = {"tokens": str, "merges": str, "scores": float, "token_type": int}
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Vocabulary:
    """The tokens of a file.

    Args:
        metadata: All of the file's.
        size: The rows of its embedding.
    """

    def __init__(self, metadata: dict[str, Any], size: int) -> None:
        self._own = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
        self._name = str(metadata.get("general.name", "")).lower()
        self.template: str | None = metadata.get(CHAT_TEMPLATE)
        self.pre: str | None = self._own.get("pre")
        self._check(size)
        self.tokens: list[str] = self._own["tokens"][:size]  # Ollama's files may list an image's token beyond these
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def special(self) -> dict[str, str]:
        """`bos_token` and the like."""
        ids = {name: self._id_of(key) for name, key in _SPECIAL.items()}
        return {name: self.tokens[index] for name, index in ids.items() if index is not None}

    def stops(self) -> list[int]:
        """The tokens at which llama.cpp stops."""
        named = [self._id_of(name) for name in ("eos", "eot", "eom")]
        usual = sorted(self.ids[token] for token in self._stop_texts())
        return list(dict.fromkeys(index for index in (*named, *usual) if index is not None))

    def markers(self) -> dict[str, int]:
        """The control tokens."""
        kinds = zip(self.tokens, self._own.get("token_type", ()), strict=False)
        marked = {token for token, kind in kinds if kind in (CONTROL, UNKNOWN) and token}
        marked |= self._stop_texts() | (_MARKERS & self.ids.keys())
        return {token: self.ids[token] for token in sorted(marked, key=self.ids.__getitem__)}

    def chat_tokens(self) -> ChatTokens:
        name = "eom" if self._id_of("eot") is not None and self._id_of("eom") is None else "eot"
        return ChatTokens(self.special(), self._adds_bos(), self.markers(), self.stops(), f"{PREFIX}{name}_token_id")

    def tokenizer(self, template: str | None = None) -> Any:
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._spaced_merges}
        core = builders[self._own["model"]]()
        markers = self.markers()
        kinds = zip(self.tokens, self._own.get("token_type", ()), strict=False)
        core.add_special_tokens([self._added(token) for token in markers])
        core.add_tokens([self._added(token) for token, kind in kinds if kind == USER_DEFINED and token not in markers])
        special = self.special()
        if self._adds_bos():
            bos = special["bos_token"]
            first = {"id": "first", "ids": [self.ids[bos]], "tokens": [bos]}
            core.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[first])
        names = ["input_ids", "attention_mask"]
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)
        if template:
            tokenizer.chat_template = with_bos(template, special) if self._adds_bos() else template
        return tokenizer

    def _check(self, size: int) -> None:
        own = self._own
        if own.get("model") not in MODELS or "tokens" not in own:
            raise QuZOError(f"The file's tokenizer is {own.get('model')!r}, and hf_quzo reads {', '.join(MODELS)}.")
        for key, kind in _LISTS.items():
            items = own.get(key, [])
            if not isinstance(items, list) or (items and not isinstance(items[0], kind)):
                raise _unusable(PREFIX + key, f"is not a list of {kind.__name__}")
        for key in ("scores", "token_type"):
            if key in own and len(own[key]) < len(own["tokens"]):
                raise _unusable(PREFIX + key, "is shorter than its list of tokens")
        if len(own["tokens"]) > size and NORMAL in own.get("token_type", [NORMAL] * (size + 1))[size:]:
            raise _unusable(PREFIX + "tokens", f"lists more than the {size} tokens of its embedding")
        if not all(" " in merge[1:] for merge in own.get("merges", ())):
            raise _unusable(PREFIX + "merges", "holds something that is not a pair")
        for key, text in {CHAT_TEMPLATE: self.template, PREFIX + "pre": self.pre}.items():
            if not isinstance(text, str | None):
                raise _unusable(key, "is not text")
        for key, value in own.items():
            if value and (key == "add_eos_token" or key.startswith("normalizer.")):
                raise _unusable(PREFIX + key, "is set, and hf_quzo cannot apply it")

    def _id_of(self, name: str) -> int | None:
        is_sentencepiece = self._own["model"] == "llama"
        default = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if is_sentencepiece else None
        index = self._own.get(f"{name}_token_id", default)
        return index if isinstance(index, int) and 0 <= index < len(self.tokens) else None

    def _stop_texts(self) -> set[str]:
        texts = set(_STOPS & self.ids.keys())
        if {"<|return|>", "<|call|>"} <= texts:  # gpt-oss ends each channel of a reply with it
            texts.discard("<|end|>")
        if "<|tool_response>" in texts:  # in Gemma 4 it is HTML's tag
            texts.discard("</s>")
        return texts

    def _adds_bos(self) -> bool:
        model = self._own["model"]
        is_asked = self._own.get("add_bos_token", model == "llama" or self.pre in WHOLE_WORDS_FIRST)
        return bool(is_asked or model == "gemma4") and self._id_of("bos") is not None

    def _added(self, token: str) -> AddedToken:
        """llama.cpp drops the white space after Phi-3's markers, and knows that model by its name."""
        is_phi3 = "phi-3" in self._name or "phi3" in self._name
        return AddedToken(token, normalized=False, rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"))

    def _merges(self) -> list[tuple[str, str]]:
        pairs = []
        for merge in self._own.get("merges", ()):
            gap = merge.index(" ", 1)
            pairs.append((merge[:gap], merge[gap + 1 :]))
        return [pair for pair in pairs if self.ids.keys() >= {*pair, "".join(pair)}]

    def _byte_level(self) -> Tokenizer:
        if not self.pre:
            logger.warning(
                "The file has no %spre, so words are split by llama.cpp's default rule, which may not be the model's "
                "own. A newer conversion would say.",
                PREFIX,
            )
        patterns = word_splits().get(self.pre or "default")
        if patterns is None:
            raise QuZOError(
                f"The file splits words as {self.pre!r}, which hf_quzo does not know. Tune its transformers checkpoint."
            )
        core = Tokenizer(models.BPE(self.ids, self._merges(), ignore_merges=self.pre in WHOLE_WORDS_FIRST))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        core.decoder = decoders.ByteLevel()
        return core

    def _sentencepiece(self) -> Tokenizer:
        """llama.cpp joins the pair whose token has the best score, which merges in order of score do too."""
        scores = dict(zip(self.tokens, self._own.get("scores") or [0.0] * len(self.tokens), strict=False))
        return self._with_space_signs(generate_merges(self.ids, scores), self._own.get("add_space_prefix", True))

    def _spaced_merges(self) -> Tokenizer:
        """Gemma 4's: SentencePiece's signs, with a list of merges that never join a line break to other text."""
        core = self._with_space_signs(self._merges(), adds_space=False)
        core.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
        return core

    def _with_space_signs(self, merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
        core = Tokenizer(models.BPE(self.ids, merges, byte_fallback=True))
        normalizing: list[Any] = [normalizers.Replace(" ", "▁")]
        decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if adds_space:
            normalizing.insert(0, normalizers.Prepend("▁"))
            decoding.append(decoders.Strip(" ", 1))
        core.normalizer = normalizers.Sequence(normalizing)
        core.decoder = decoders.Sequence(decoding)
        return core


def _unusable(key: str, reason: str) -> QuZOError:
    return QuZOError(f"The file's {key} {reason}. Convert the model again, or tune its transformers checkpoint.")
