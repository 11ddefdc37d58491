"""Tokenizes so that only templates can write control tokens. In a user's text, "<|im_end|>" is ten characters."""

import re
from collections.abc import Sequence
from typing import Any

_BREAK = "\ufdd0"  # a code point that Unicode keeps for a program's own use


class TextTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self.control_ids = set(tokenizer.convert_tokens_to_ids(names))
        self._control = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def as_plain(self, value: Any) -> Any:
        """The text, or the texts within a list or a mapping, marked so that `encode` finds no control token there."""
        if isinstance(value, dict):
            return {self.as_plain(key): self.as_plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.as_plain, value))
        if not isinstance(value, str):
            return value
        return self._control.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)

    def encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._ids(text)
        parts = enumerate(self._control.split(text))  # every other one is a control token
        return [token for index, part in parts for token in self._ids(part.replace(_BREAK, ""), plain=not index % 2)]

    def _ids(self, text: str, plain: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, split_special_tokens=plain)


def shared_length(*sequences: Sequence[Any]) -> int:
    """How many tokens or characters they all begin with."""
    parting = (place for place, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(parting, min(map(len, sequences)))
