"""Checks what a chat template wrote against the messages that it was given."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from hf_quzo.tasks.conversations import Message

SYSTEM_PROMPT = "a system prompt"
REASONING = "reasoning"
TOOLS = "the tools"
CALLS = "tool calls"

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

_TEXT_NAMES = {
    "system": SYSTEM_PROMPT,
    "user": "a user's turn",
    "assistant": "a reply's text",
    "tool": "a tool's result",
}
# A template may trim, quote and escape what it writes, so only letters and digits are compared.
_LAYOUT = re.compile(r"\\[nrt]|\W")


def missing_from_prompt(rendered: str, messages: Iterable[Message], tools: Iterable[Any]) -> str | None:
    """The name of the first thing that was left out. Earlier reasoning may be, as it is when a model is served."""
    parts = [(TOOLS, tool["function"].get("name", "")) for tool in tools]
    parts += [part for message in messages for part in _parts(message) if part[0] != REASONING]
    return _first_missing(rendered, parts)


def missing_from_reply(rendered: str, reply: Message) -> str | None:
    """The name of the first thing that was left out."""
    return _first_missing(rendered, _parts(reply))


def _first_missing(rendered: str, parts: Iterable[tuple[str, Any]]) -> str | None:
    squeezed = None
    for name, value in parts:
        text = str(value)
        if text not in rendered:
            squeezed = squeezed or _squeezed(rendered)
            if _squeezed(text) not in squeezed:
                return name
    return None


def _squeezed(text: str) -> str:
    return _LAYOUT.sub("", text).casefold()


def _parts(message: Message) -> Iterator[tuple[str, Any]]:
    """Everything that the message says, each with a name for it."""
    text = message["content"]
    if message["role"] == "assistant":
        inline, _, text = text.rpartition(THINK_CLOSE)
        yield REASONING, inline.replace(THINK_OPEN, "", 1)
        yield REASONING, message.get("reasoning_content", "")
    yield _TEXT_NAMES[message["role"]], text
    for call in message.get("tool_calls", ()):
        yield CALLS, call["function"]["name"]
        for value in _keys_and_values(call["function"]["arguments"]):
            yield "a tool's argument", value


def _keys_and_values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys_and_values(item)
    elif value is not None:
        yield value
