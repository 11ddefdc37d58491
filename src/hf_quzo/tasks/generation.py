"""Generation: the answer is free text. Covers completions, instructions, conversations and extractive QA."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_nested, as_text, lookup
from hf_quzo.tasks.task import Example, Task, UnusableRow
from hf_quzo.tasks.template import conversation

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


@dataclass(frozen=True, kw_only=True)
class Generation(Task):
    kind = "generation"

    chat: bool = False  # is the prompt a user's turn, or a whole conversation, for the model's chat template?
    single_line: bool = False  # does an answer end at its first line break?
    max_new_tokens: int = 256

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise QuZOError(f"max_new_tokens must be 1 or more, not {self.max_new_tokens}.")

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        turns = read_turns(lookup(row, self.input_columns[0])) if self.chat else []
        if turns:
            # The last reply is the answer, and must not be in the prompt even when predicting.
            turns = turns[:-1] if turns[-1][0] == "assistant" else turns
            if not any(text for _, text in turns):
                raise UnusableRow("no text")
            prompt = conversation(turns)
        else:
            prompt = self._prompt(row)
            prompt = conversation([("user", str(prompt).strip())]) if self.chat else prompt
        references = read_references(lookup(row, self.label_column)) if labelled else ()
        if labelled and not references:
            raise UnusableRow("no answer")
        return Example(prompt, references=references, is_span=_is_span(lookup(row, self.label_column)))


def _is_span(cell: Any) -> bool:
    nested = as_nested(cell)
    first = nested[0] if isinstance(nested, list) and nested else nested
    return isinstance(first, Mapping) and "answer_start" in first


def read_turns(cell: Any) -> list[tuple[str, str]]:
    """The (role, text) pairs of a conversation, or none if the cell is not one."""
    messages = as_nested(cell)
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return []
    turns = []
    for message in messages:
        role = as_text(message.get("role", message.get("from"))).lower()
        content = message.get("content", message.get("value"))
        if not role:
            return []
        if isinstance(content, list):  # [{"type": "text", "text": "..."}]
            content = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        turns.append((_ROLES.get(role, role), as_text(content)))
    return turns


def read_references(cell: Any) -> tuple[str, ...]:
    """The right answers in a cell: a text, a list of texts, SQuAD's `answers`, or a conversation's last reply."""
    if turns := read_turns(cell):
        cell = turns[-1][1] if turns[-1][0] == "assistant" else None
    elif isinstance(nested := as_nested(cell), Mapping) and "text" in nested and "answer_start" in nested:
        cell = nested
    items = cell if isinstance(cell, list) else [cell]
    answers = [item.get("text", item) if isinstance(item, Mapping) else item for item in items]
    flat = [text for answer in answers for text in (answer if isinstance(answer, list) else [answer])]
    return tuple(filter(None, map(as_text, flat)))
