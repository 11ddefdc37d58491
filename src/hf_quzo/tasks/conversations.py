"""A conversation, as the messages that a chat template takes."""

from dataclasses import dataclass, replace
from typing import Any

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in the one that they read


class Malformed(Exception):
    """A conversation that cannot be understood. Dropping it would hide a fault in whatever wrote the file."""


class NotText(Malformed):
    """A conversation with an image, a sound or a file."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} that is not text, and only text can be learnt")


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    masked: frozenset[int] = frozenset()  # the messages that the data keeps out of the loss
    tools: tuple[Any, ...] = ()

    @property
    def supervised(self) -> list[int]:
        """The replies that are in the loss mask."""
        replies = (index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        return [index for index in replies if index not in self.masked and index > 0]

    @property
    def exchange_starts(self) -> list[int]:
        """Where the conversation could begin: at 0, and at each turn of the user's that follows a reply."""
        starts = [0]
        has_reply = False
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant":
                has_reply = True
            elif message["role"] == "user" and has_reply:
                starts.append(index)
                has_reply = False
        return starts

    def until(self, end: int) -> "Conversation":
        return replace(self, messages=self.messages[:end])

    def window(self, start: int, end: int) -> tuple[Message, ...]:
        """Those messages, after any system prompt that came before them."""
        system = tuple(message for message in self.messages[:start] if message["role"] == "system")
        return system + self.messages[start:end]

    def followed_by(self, other: "Conversation") -> "Conversation":
        masked = self.masked | {len(self.messages) + index for index in other.masked}
        return Conversation(self.messages + other.messages, masked, self.tools or other.tools)


def said_by(role: str, text: str) -> Conversation:
    return Conversation(({"role": role, "content": text},))
