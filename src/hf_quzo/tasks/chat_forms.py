"""Reads conversations in OpenAI's, ShareGPT's, Alpaca's, Gemini's and OpenAssistant's forms."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from hf_quzo.tasks.cells import Row, as_nested, as_number, as_text, as_written, column_key, label_key
from hf_quzo.tasks.conversations import REASONING_KEYS, Conversation, Malformed, Message, NotText, said_by

SYSTEM_COLUMNS = ("system", "systemprompt", "systemmessage", "systeminstruction")  # as `column_key` spells them

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_TEXT_KEYS = ("content", "value", "parts")
_CALL_KEYS = ("tool_calls", "function_call")
_LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable")  # 0 or false: no loss
_MEDIA_KEYS = frozenset(
    {"image", "images", "imageurl", "imagepath", "audio", "audios", "video", "videos", "inlinedata", "filedata"}
)
_KNOWN_KEYS = {"role", "from", "name", "tool_call_id", "masked", *_TEXT_KEYS, *_CALL_KEYS, *_LOSS_KEYS, *REASONING_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_PART_TYPES = ("text", "image", "input_", "output_", "audio", "video", "file", "document", "tool_", *_REASONING_PARTS)


def is_conversation(cell: Any) -> bool:
    items = _items(cell)
    return isinstance(items, list) and any(map(_is_message, items))


def read_conversation(cell: Any) -> Conversation:
    items = _items(cell)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise Malformed('it must be a list of messages, such as [{"role": "user", "content": "..."}]')
    messages = tuple(_message(item, number) for number, item in enumerate(items, 1))
    masked = frozenset(index for index, item in enumerate(items) if _is_masked(item))
    return Conversation(messages, masked)


def with_surroundings(conversation: Conversation, row: Row, used: list[str]) -> Conversation:
    """Adds what the row holds in other columns than those `used`: a system prompt, Alpaca's history, and tools."""
    source = as_nested(row.get(used[0]))
    cells = {**source, **row} if isinstance(source, dict) else row
    used_keys = set(map(column_key, used))
    others = {column_key(name): cell for name, cell in cells.items() if column_key(name) not in used_keys}
    if not others:
        return conversation
    for name in sorted(others.keys() & _MEDIA_KEYS):
        if _is_filled(others[name]):
            raise NotText(f"it has a column, {name!r},")
    opening = Conversation((), tools=_tools(others.get("tools") or others.get("functions")))
    system = next((others[name] for name in SYSTEM_COLUMNS if as_text(others.get(name))), None)
    if system is not None:
        text = _system_text(system)
        if conversation.messages[0] != {"role": "system", "content": text}:
            opening = opening.followed_by(said_by("system", text))
    for pair in _list(others.get("history"), "the history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Malformed("the history must be a list of [question, reply] pairs")
        opening = opening.followed_by(said_by("user", as_written(pair[0])))
        opening = opening.followed_by(said_by("assistant", as_written(pair[1])))
    return opening.followed_by(conversation)


def unread_fields(cells: Iterable[Any]) -> list[str]:
    """What messages hold that has no place in a conversation: unknown fields, and weights other than 0 and 1."""
    found = set()
    for cell in filter(is_conversation, cells):
        for item in filter(_is_message, _items(cell)):
            found |= {key for key in item.keys() - _KNOWN_KEYS if _is_filled(item[key])}
            found |= {key for key in item.keys() & _LOSS_KEYS if as_number(item[key]) not in (None, 0, 1)}
    return sorted(found)


def is_false(value: Any) -> bool:
    return value is not None and label_key(value) in ("0", "false")


def _items(cell: Any) -> Any:
    """A cell may also be one message, a tree of them, or an object that holds the list."""
    nested = as_nested(cell)
    if not isinstance(nested, dict):
        return nested
    if _role(nested) in _ROLES and "replies" in nested:
        return _best_branch(nested)
    if _role(nested) in _ROLES and nested.keys() & {*_TEXT_KEYS, *_CALL_KEYS}:
        return [nested]
    return nested.get("messages") or nested.get("contents")


def _best_branch(root: dict[str, Any]) -> list[Message]:
    """The path through a tree that takes the best-ranked reply at every fork."""

    def rank(reply: dict[str, Any]) -> tuple[float, bool]:
        number = as_number(reply.get("rank"))
        return (math.inf if number is None else number, not reply.get("replies"))

    path = []
    node: dict[str, Any] | None = root
    while node is not None:
        path.append({"role": node.get("role"), "content": node.get("text", node.get("content"))})
        replies = node["replies"] if isinstance(node.get("replies"), list) else []
        kept = [reply for reply in replies if isinstance(reply, dict) and not reply.get("deleted")]
        node = min(kept, key=rank, default=None)
    return path


def _is_message(item: Any) -> bool:
    """An answer in JSON may have a field called role, too."""
    if not isinstance(item, dict) or ("role" not in item and "from" not in item):
        return False
    return _role(item) in _ROLES or "content" in item or "value" in item


def _role(item: Mapping[str, Any]) -> str:
    return str(item.get("role") or item.get("from") or "").strip().lower()


def _is_masked(item: Mapping[str, Any]) -> bool:
    if len(item) <= 2:  # a speaker and a text
        return False
    return any(is_false(item.get(key)) for key in _LOSS_KEYS) or label_key(item.get("masked")) in ("1", "true")


def _is_filled(value: Any) -> bool:
    return isinstance(value, bytes) or as_text(value) not in ("", "[]")


def _has_media(item: Mapping[str, Any]) -> bool:
    return any(column_key(key) in _MEDIA_KEYS and _is_filled(value) for key, value in item.items())


def _message(item: Mapping[str, Any], number: int) -> Message:
    speaker = _role(item)
    if speaker not in _ROLES:
        raise Malformed(f"message {number} has the role {speaker[:20]!r}, not system, user, assistant or tool")
    role = _ROLES[speaker]
    if len(item) == 2 and isinstance(item.get("content"), str) and speaker == role:  # most are, and this is quick
        return {"role": role, "content": as_written(item["content"])}
    if _has_media(item):
        raise NotText(f"message {number} has an attachment")
    content = next((item[key] for key in _TEXT_KEYS if item.get(key) is not None), None)
    calls = [item["function_call"]] if item.get("function_call") else _list(item.get("tool_calls"), "tool_calls")
    if speaker == "function_call":  # ShareGPT writes the call, or a list of them, as the text
        written = as_nested(content)
        calls = written if isinstance(written, list) else [written]
        content = None
    if content is None and not calls:
        raise Malformed(f"message {number} has no content")
    text, reasoning = _text_and_reasoning(content, role, number)
    message: Message = {"role": role, "content": text}
    message |= {key: item[key] for key in ("name", "tool_call_id") if item.get(key) is not None}
    if calls:
        message["tool_calls"] = [_call(call, number) for call in calls]
    reasoning = next((as_written(item[key]) for key in REASONING_KEYS if item.get(key)), reasoning)
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message


def _text_and_reasoning(content: Any, role: str, number: int) -> tuple[str, str]:
    if not isinstance(content, dict | list):
        return as_written(content), ""
    if not isinstance(content, list) or not all(map(_is_part, content)):
        if role == "user":
            raise Malformed(f"message {number} has content that is neither text nor a list of parts")
        return json.dumps(content, ensure_ascii=False), ""  # what a tool returns, or an answer in JSON
    texts = []
    thoughts = []
    for part in content:
        if isinstance(part, str):
            texts.append(as_written(part))
        elif part.get("type") in _REASONING_PARTS or part.get("thought"):
            thoughts.append(_part_text(part, number))
        else:
            texts.append(_part_text(part, number))
    return "".join(texts), "".join(thoughts)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    if part.get("type") is not None:
        return str(part["type"]).startswith(_PART_TYPES)
    keys = {column_key(key) for key, value in part.items() if value is not None}  # Gemini's parts have no type
    return keys - {"thought", "thoughtsignature"} == {"text"} or _is_call(part) or _has_media(part)


def _is_call(part: Mapping[str, Any]) -> bool:
    keys = {column_key(key) for key, value in part.items() if value is not None}
    return str(part.get("type")).startswith("tool_") or bool(keys & {"functioncall", "functionresponse"})


def _part_text(part: Mapping[str, Any], number: int) -> str:
    if _is_call(part):
        raise Malformed(f"message {number} has a tool's call or result as a part; use tool_calls and the role tool")
    if _is_masked(part):
        raise Malformed(f"message {number} keeps one of its parts out of the loss; only a whole message can be")
    texts = [part[key] for key in ("text", "value", "content", *_REASONING_PARTS) if part.get(key) is not None]
    if part.get("type") not in (None, *_TEXT_PARTS, *_REASONING_PARTS) or _has_media(part) or not texts:
        raise NotText(f"message {number} has a part")
    return as_written(next(filter(None, texts), ""))


def _system_text(cell: Any) -> str:
    nested = as_nested(cell)
    if isinstance(nested, dict) and nested.keys() & set(_TEXT_KEYS):
        return _message(nested | {"role": "system"}, 1)["content"]
    return _text_and_reasoning(cell, "system", 1)[0]


def _call(call: Any, number: int) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed(f"message {number} has a tool call without a function's name")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {})
    if isinstance(arguments, str):  # OpenAI writes them as text
        arguments = as_nested(arguments.strip())
    if not isinstance(arguments, dict):
        raise Malformed(f"message {number} has a tool call whose arguments are not a JSON object")
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(cell: Any) -> tuple[Any, ...]:
    tools = _list(cell, "the tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise Malformed("each of the tools must be a JSON object")
    flat = [inner for tool in tools for inner in tool.get("functionDeclarations") or [tool]]
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in flat)


def _list(cell: Any, what: str) -> list[Any]:
    items = as_nested(cell.strip() if isinstance(cell, str) else cell)
    if isinstance(items, list):
        return items
    if as_text(items):
        raise Malformed(f"{what} must be a list")
    return []


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column every key, with nulls. In calls and tools they would be learnt."""
    return {
        name: _without_nulls(cell) if column_key(name) in ("tools", "functions") or is_conversation(cell) else cell
        for name, cell in row.items()
    }


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return value
