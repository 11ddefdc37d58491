"""Conversations in OpenAI's, ShareGPT's and Alpaca's forms, all as the messages that a chat template takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.tasks.cells import Row, as_nested, as_text, as_written, label_key, lookup

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "human": "user"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "chatgpt", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_CONTENTS = {"content", "value", "tool_calls", "function_call"}
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Malformed(Exception):
    """A conversation that cannot be understood. Dropping it would hide a fault in whatever wrote the file."""


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    untaught: frozenset[int] = frozenset()  # the replies that have a weight of 0
    tools: tuple[Any, ...] = ()

    @property
    def taught(self) -> list[int]:
        replies = (index for index, message in enumerate(self.messages) if message["role"] == "assistant")
        return [index for index in replies if index not in self.untaught and index > 0]

    def until(self, end: int) -> "Conversation":
        return replace(self, messages=self.messages[:end])

    def followed_by(self, other: "Conversation") -> "Conversation":
        untaught = self.untaught | {len(self.messages) + index for index in other.untaught}
        return Conversation(self.messages + other.messages, untaught, self.tools or other.tools)

    def without_first_exchange(self) -> "Conversation | None":
        """From the user's second turn on, with the system prompt. None if there is no such turn."""
        roles = [message["role"] for message in self.messages]
        turns = [i for i, role in enumerate(roles) if role == "user" and "assistant" in roles[:i]]
        if not turns:
            return None
        kept = [i for i, role in enumerate(roles) if i >= turns[0] or role == "system"]
        untaught = frozenset(place for place, index in enumerate(kept) if index in self.untaught)
        return Conversation(tuple(self.messages[index] for index in kept), untaught, self.tools)


def said_by(role: str, text: str) -> Conversation:
    return Conversation(({"role": role, "content": text},))


def is_conversation(cell: Any) -> bool:
    return isinstance(items := _messages(cell), list) and any(map(_is_message, items))


def _messages(cell: Any) -> Any:
    """A cell may also be one message, or an object that holds the list, as in OpenAI's preference files."""
    if not isinstance(nested := as_nested(cell), Mapping):
        return nested
    return [nested] if _role(nested) in _ROLES and nested.keys() & _CONTENTS else nested.get("messages")


def _is_message(item: Any) -> bool:
    """An answer in JSON may have a field called role, too."""
    has_speaker = isinstance(item, Mapping) and bool(item.keys() & {"role", "from"})
    return has_speaker and (_role(item) in _ROLES or bool(item.keys() & {"content", "value"}))


def _role(item: Mapping[str, Any]) -> str:
    return as_text(item.get("role") or item.get("from")).lower()


def read_conversation(cell: Any) -> Conversation:
    items = _messages(cell)
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise Malformed('it must be a list of messages, such as [{"role": "user", "content": "..."}]')
    untaught = frozenset(index for index, item in enumerate(items) if is_false(item.get("weight")))
    return Conversation(tuple(_message(item, number) for number, item in enumerate(items, 1)), untaught)


def with_surroundings(conversation: Conversation, row: Row, used: list[str]) -> Conversation:
    """Adds what the row holds in other columns than those `used`: a system prompt, Alpaca's history, and tools."""
    cells = {name: None if name in map(str.lower, used) else lookup(row, name) for name in ("system", "history")}
    source = as_nested(lookup(row, used[0]))
    opening = Conversation((), tools=_tools(row) or (_tools(source) if isinstance(source, Mapping) else ()))
    if as_text(cells["system"]) and conversation.messages[0]["role"] != "system":
        opening = opening.followed_by(said_by("system", as_written(cells["system"])))
    for pair in _list(cells["history"], "the history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("the history must be a list of [question, reply] pairs")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            opening = opening.followed_by(said_by(role, as_written(text)))
    return opening.followed_by(conversation)


def is_false(value: Any) -> bool:
    return label_key(value) in ("0", "false")


def _message(item: Mapping[str, Any], number: int) -> Message:
    name = _role(item)
    if name not in _ROLES:
        raise Malformed(f"message {number} has the role {name[:20]!r}, not system, user, assistant or tool")
    content = next((item[key] for key in ("content", "value") if item.get(key) is not None), None)
    calls = [item["function_call"]] if item.get("function_call") else _list(item.get("tool_calls"), "tool_calls")
    if name == "function_call":  # ShareGPT writes the call, or a list of them, as the text
        content, calls = None, calls_of if isinstance(calls_of := as_nested(content), list) else [calls_of]
    if content is None and not calls:
        raise Malformed(f"message {number} has no content")
    message: Message = {"role": _ROLES[name], "content": _text(content, name, number)}
    message |= {key: item[key] for key in ("name", "tool_call_id") if item.get(key) is not None}
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    for key in (key for key in _REASONING if item.get(key)):  # templates differ in the key that they read
        message |= dict.fromkeys(_REASONING, as_written(item[key]))
    return message


def _text(content: Any, role: str, number: int) -> str:
    is_parts = isinstance(content, list) and all(isinstance(part, str) or _is_part(part) for part in content)
    if isinstance(content, Mapping | list) and not is_parts:
        if _ROLES[role] == "user":
            raise Malformed(f"message {number} has content that is neither text nor a list of parts")
        return json.dumps(content, ensure_ascii=False)  # what a tool returns, or an answer in JSON
    texts = (
        [part if isinstance(part, str) else part.get("text") for part in content]
        if is_parts
        else ["" if content is None else content]
    )
    if is_parts and any(isinstance(part, Mapping) and part["type"].startswith("tool_") for part in content):
        raise Malformed(f"message {number} has a tool's call or result as a part; use tool_calls and the role tool")
    if None in texts:
        raise Malformed(f"message {number} has a part that is not text, and only text can be learnt")
    return "".join(map(as_written, texts))


def _is_part(part: Any) -> bool:
    kinds = ("text", "image", "input_", "output_", "audio", "video", "file", "tool_use", "tool_result", "thinking")
    return isinstance(part, Mapping) and str(part.get("type")).startswith(kinds)


def _call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Malformed(f"message {number} has a tool call without a function's name")
    arguments = function.get("arguments") or {}
    arguments = as_nested(arguments.strip()) if isinstance(arguments, str) else arguments  # OpenAI writes them as text
    if not isinstance(arguments, Mapping):
        raise Malformed(f"message {number} has a tool call whose arguments are not a JSON object")
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(row: Row) -> tuple[Any, ...]:
    tools = _list(lookup(row, "tools") or lookup(row, "functions"), "the tools")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise Malformed("each of the tools must be a JSON object")
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def _list(cell: Any, what: str) -> list[Any]:
    items = as_nested(cell.strip() if isinstance(cell, str) else cell)
    if not isinstance(items, list) and as_text(items):
        raise Malformed(f"{what} must be a list")
    return items if isinstance(items, list) else []
