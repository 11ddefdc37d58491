"""Generation: the answer is free text. Covers completions, instructions, conversations and extractive QA."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_nested, as_text, as_written, column_key, label_key, lookup
from hf_quzo.tasks.chat_forms import is_conversation, is_false, read_conversation, with_surroundings
from hf_quzo.tasks.conversations import Conversation, Malformed, said_by
from hf_quzo.tasks.task import Example, Task, UnusableRow
from hf_quzo.tasks.template import conversation, parse

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Generation(Task):
    """A field that is None is settled when the data meets a tokenizer."""

    kind = "generation"

    chat: bool = False  # is the prompt a user's turn, or a whole conversation, for the model's chat template?
    single_line: bool = False  # does an answer end at its first line break?
    max_new_tokens: int | None = DEFAULT_NEW_TOKENS
    keeps_whitespace: bool = False  # around the prompt's cells and the answer
    control_tokens: bool | None = False  # are the texts formatted already, with the model's own turn markers?

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None and self.max_new_tokens < 1:
            raise QuZOError(f"max_new_tokens must be 1 or more, not {self.max_new_tokens}.")

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        return self._example(row, self.label_column, labelled)

    def _example(self, row: Row, column: str, labelled: bool) -> Example:
        if labelled and column_key(column) != "label" and self._is_marked_bad(row):
            raise UnusableRow("label: false")
        if self.chat:
            return self._chat_example(row, column, labelled)
        prompt = self._prompt(row)
        cell = lookup(row, column)
        references = read_references(cell) if labelled else ()
        if labelled and not references:
            raise UnusableRow("no answer")
        if self.keeps_whitespace:
            prompt = replace(prompt, values=tuple(as_written(lookup(row, name)) for name in parse(self.template)[1]))
            if labelled and isinstance(cell, str) and not _is_span(cell):
                references = (as_written(cell),)
        return Example(prompt, references=references, is_span=_is_span(cell))

    def _is_marked_bad(self, row: Row) -> bool:
        """As in data for KTO. Beside a prompt that is no chat, a label of 0 may be just a class."""
        mark = lookup(row, "label")
        return is_false(mark) and (self.chat or label_key(mark) == "false")

    def _chat_example(self, row: Row, column: str, labelled: bool) -> Example:
        inputs = self.input_columns
        cell = lookup(row, inputs[0])
        holds_the_reply = inputs[0] == column
        if is_conversation(cell) or (labelled and holds_the_reply and as_text(cell)):
            chat = read_conversation(cell)
        else:
            chat = said_by("user", str(self._prompt(row)).strip())
        if labelled and not holds_the_reply:
            chat = _with_reply(chat, lookup(row, column))
        return chat_example(with_surroundings(chat, row, inputs), labelled=labelled)


def chat_example(chat: Conversation, *, labelled: bool = True) -> Example:
    """The last supervised reply is the answer. It is never in the prompt, even when predicting."""
    if labelled:
        supervised = chat.supervised
        if not supervised:
            raise UnusableRow("weight: 0" if chat.masked else "no answer")
        end = supervised[-1]
    elif chat.messages[-1]["role"] == "assistant":
        end = len(chat.messages) - 1
    else:
        end = len(chat.messages)
    turns = [(message["role"], message["content"]) for message in chat.messages[:end]]
    if not any(text.strip() for _, text in turns):
        raise UnusableRow("no text")
    if not labelled:
        return Example(conversation(turns), chat=chat.until(end))
    last = chat.messages[end]
    answer = json.dumps(last["tool_calls"], ensure_ascii=False) if "tool_calls" in last else last["content"]
    if not answer.strip():
        raise UnusableRow("no answer")
    return Example(conversation(turns), references=(answer,), chat=chat.until(end + 1))


def _with_reply(chat: Conversation, cell: Any) -> Conversation:
    """The cell is a reply's text, the messages that follow, or the whole conversation again."""
    if not as_text(cell):
        return chat
    if not is_conversation(cell):
        text = as_written(cell) if isinstance(cell, str) else next(iter(read_references(cell)), "")
        return chat.followed_by(said_by("assistant", text))
    given = read_conversation(cell)
    if given.messages[0]["role"] == "assistant":
        return chat.followed_by(given)
    if chat.messages[0]["role"] == "system" and given.messages[0]["role"] != "system":
        return Conversation(chat.messages[:1]).followed_by(given)
    return given


def _is_span(cell: Any) -> bool:
    nested = as_nested(cell)
    first = nested[0] if isinstance(nested, list) and nested else nested
    return isinstance(first, Mapping) and "answer_start" in first


def read_turns(cell: Any) -> list[tuple[str, str]]:
    """The (role, text) pairs of a conversation, or none if the cell is not one."""
    try:
        messages = read_conversation(cell).messages if is_conversation(cell) else ()
    except Malformed:
        return []
    return [(message["role"], message["content"]) for message in messages]


def read_references(cell: Any) -> tuple[str, ...]:
    """The right answers in a cell: a text, a list of texts, SQuAD's `answers`, or a conversation's last reply."""
    if turns := read_turns(cell):
        cell = turns[-1][1] if turns[-1][0] == "assistant" else None
    elif isinstance(nested := as_nested(cell), Mapping) and "text" in nested and "answer_start" in nested:
        cell = nested
    items = cell if isinstance(cell, list) else [cell]
    if any(isinstance(item, Mapping) and not _wraps_text(item) for item in items):  # an answer in JSON, not as text
        items = [json.dumps(cell, ensure_ascii=False)]
    answers = [item["text"] if isinstance(item, Mapping) else item for item in items]
    flat = [text for answer in answers for text in (answer if isinstance(answer, list) else [answer])]
    return tuple(filter(None, map(as_text, flat)))


def _wraps_text(item: Mapping[str, Any]) -> bool:
    return "text" in item and all(key == "text" or key.startswith("answer_") for key in item)
