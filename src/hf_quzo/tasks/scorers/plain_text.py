"""Tokenizes so that only templates can write control tokens. In a user's text, "<|im_end|>" is ten characters."""

import re
from typing import Any

_BREAK = "\ufdd0"  # a code point that Unicode keeps for a program's own use


class TextTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.reads_control_tokens = False  # for data that is formatted already
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        names = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._names = tuple(names)
        self.control_ids = set(tokenizer.convert_tokens_to_ids(names))
        self._control = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def as_plain(self, value: Any) -> Any:
        """The text, or the texts within a list or a mapping, marked so that `encode` finds no control token there."""
        if isinstance(value, dict):
            return {self.as_plain(key): self.as_plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.as_plain, value))
        if not isinstance(value, str) or self.reads_control_tokens:
            return value
        return self._control.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)

    def is_formatted(self, text: str) -> bool:
        """Whether a control token opens or closes it, as in text that has been through a chat template."""
        return bool(self._control.match(text.lstrip())) or self.ends_with_control_token(text)

    def ends_with_control_token(self, text: str) -> bool:
        return text.rstrip().endswith(self._names)

    def has_control_token(self, text: str) -> bool:
        return bool(self._control.search(text))

    def encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._ids(text)
        parts = enumerate(self._control.split(text))  # every other one is a control token
        return [token for index, part in parts for token in self._ids(part.replace(_BREAK, ""), plain=not index % 2)]

    def _ids(self, text: str, plain: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, split_special_tokens=plain)
