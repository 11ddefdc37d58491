"""Finds the inputs, the answers and the kind of task."""

import re
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import as_number, as_text, column_key, listed, lookup
from hf_quzo.tasks.chat_forms import SYSTEM_COLUMNS
from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.inference.answers import answer_format, naming_options
from hf_quzo.tasks.inference.labels import classification_task, continuing, multi_label_task
from hf_quzo.tasks.inference.options import TaskOptions
from hf_quzo.tasks.inference.prompts import heading, template_for
from hf_quzo.tasks.inference.replies import feedback_task, rewarded_task
from hf_quzo.tasks.inference.unsupported import check_unread_columns, refuse_flat_trees, refuse_sequences
from hf_quzo.tasks.inference.writing import (
    corpus_task,
    generation_fields,
    is_chatty,
    preference_task,
    without_surroundings,
)
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.multiple_choice import MultipleChoice
from hf_quzo.tasks.regression import Regression, knots_for
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.template import parse

_LONGEST_LABEL = 3  # words, in a column whose name says that it holds replies


def infer_task(table: Table, options: TaskOptions | None = None, earlier: Task | None = None) -> Task:
    """Work out how a table's rows become prompts and answers.

    Args:
        table: The rows. Guesses that deserve a look are added to its `notes`.
        options: What the user has settled.
        earlier: The task that the model was tuned on.
    """
    options = options or TaskOptions()
    if options.reward:
        return rewarded_task(table, options, guess.sample_rows(table))
    if isinstance(earlier, Classification) and options.task is None:
        options = continuing(table, options, earlier)
    if options.task is None and options.label_column is None:
        refuse_flat_trees(table)
    rows = guess.sample_rows(table)
    task: Task | None = corpus_task(table, options, rows) or preference_task(table, options, rows, earlier)
    task = task or feedback_task(table, options, rows, earlier)
    if task is not None:
        return task
    roles = _column_roles(table, options, rows)
    inputs = roles.inputs
    label = roles.label
    kind = options.task or ("multiple_choice" if roles.choices else _kind_for(table, roles, options, earlier))
    if kind != "multiple_choice":
        refuse_sequences(label, inputs, rows, kind)
    if options.label_words and kind not in ("classification", "multi_label"):
        raise QuZOError(f"Label words are for classification, but the task is {kind}. Leave them out.")
    if kind == "generation":
        are_guessed = options.template is None and not options.text_columns
        check_unread_columns(table, [*inputs, label], rows, are_guessed=are_guessed)
        return Generation(**generation_fields(table, options, inputs, label, is_chatty(earlier) and are_guessed))
    common: dict[str, Any] = {"label_column": label.name, "max_length": options.max_length}
    template = options.template or template_for(inputs, heading(label) if label.words != ("column",) else "Label")
    if kind == "regression":
        return Regression(template=template, knots=knots_for(_targets(table, label)), **common)
    if kind == "multi_label":
        return multi_label_task(table, options, label, template, earlier, common)
    if kind == "classification":
        return classification_task(table, options, label, template, earlier, roles.twins, common)
    if not roles.choices:
        raise QuZOError(f"Found no options among the columns {listed(table.columns)}. Name them with --choice_columns.")
    return MultipleChoice(
        template=options.template or template_for(inputs, "Answer"),
        choice_columns=tuple(roles.choices),
        answer_format=options.answer_format or answer_format(table, roles.choices, label),
        **common,
    )


@dataclass(frozen=True)
class _Roles:
    inputs: list[Column]
    label: Column
    choices: list[str]
    twins: dict[str, dict[str, str]]  # the columns that go one to one with the labels, and their values by label


def _column_roles(table: Table, options: TaskOptions, rows: list[dict[str, Any]]) -> _Roles:
    named = parse(options.template)[1] if options.template is not None else options.text_columns or ()
    inputs = [guess.describe(table.column(name), rows) for name in named]
    input_names = [column.name for column in inputs]
    free = [guess.describe(name, rows) for name in table.columns if name not in input_names]
    if any(column.is_conversation for column in free if column_key(column.name) not in SYSTEM_COLUMNS):
        free = [column for column in free if column_key(column.name) not in SYSTEM_COLUMNS]
    choices = [table.column(name) for name in options.choice_columns or ()]
    if not choices and options.task in (None, "multiple_choice") and not options.label_words:
        choices = guess.find_choice_columns(free, rows)
    free = [column for column in free if column.name not in choices]
    label = _label_column(table, options, naming_options(free, choices, rows) or free, rows)
    if label.name in input_names and not label.is_conversation:
        raise QuZOError(f"The prompt would give the answer away: it holds the column {label.name!r}. Take it out.")
    free = [column for column in free if column.name != label.name]
    twins = {column.name: names for column in free if (names := guess.names_for(label, column, rows))}
    if not inputs and not any(column.is_verbal for column in free if column.name not in twins):
        twins = {}
    free = [column for column in free if column.name not in twins]
    table.notes += [f"{name!r} goes one to one with the labels, so it stays out of the prompt" for name in twins]
    inputs = inputs or _chat_input(free, label) or _input_columns(table, without_surroundings(free), label, rows)
    if not inputs:
        raise QuZOError(f"{table.name} has no column of text beside {label.name!r}. It needs texts and their answers.")
    return _Roles(inputs, label, choices, twins)


def _chat_input(free: list[Column], label: Column) -> list[Column]:
    """The column with the turns before the reply, in a table of chats. It may be the reply's own."""
    if not label.is_conversation and not any(column.is_conversation for column in free):
        return []
    if label.is_conversation and not label.is_named(guess.ANSWER_NAMES):
        return [label]
    asking = [column for column in free if column.is_conversation or column.words in (("prompt",), ("instruction",))]
    return asking[:1] or [label]


def _label_column(table: Table, options: TaskOptions, free: list[Column], rows: list[dict[str, Any]]) -> Column:
    if options.label_column is not None:
        return guess.describe(table.column(options.label_column), rows)
    ranked = guess.rank_label_columns(free) or (free if len(free) == 1 < len(table.columns) else [])
    conversations = [column for column in free if column.is_conversation]
    if conversations and options.task != "classification":
        return next((column for column in ranked if column.is_named(guess.ANSWER_NAMES)), conversations[-1])
    if options.task == "generation":
        ranked.sort(key=lambda column: not column.is_named(guess.ANSWER_NAMES))
    if not ranked:
        raise QuZOError(
            f"Cannot tell which column of {table.name} holds the answers: it has {listed(table.columns)}. "
            "Name it with --label_column."
        )
    if len(ranked) > 1 and not ranked[0].is_named(guess.LABEL_NAMES | {"answer", "answers"}):
        others = listed(column.name for column in ranked[1:])
        table.notes.append(f"took {ranked[0].name!r} as the label; --label_column chooses another, such as {others}")
    return ranked[0]


def _input_columns(table: Table, free: list[Column], label: Column, rows: list[dict[str, Any]]) -> list[Column]:
    found = guess.find_input_columns(free, rows)
    leaks = [column for column in found if guess.restates_the_row(column, found, label, rows)]
    if len(leaks) == len(found):  # copies of one passage
        return found
    table.notes += [
        f"{column.name!r} repeats the row with its answer, so it stays out of the prompt" for column in leaks
    ]
    return [column for column in found if column not in leaks]


def _kind_for(table: Table, roles: _Roles, options: TaskOptions, earlier: Task | None) -> str:
    label = roles.label
    if label.is_conversation:
        return "generation"
    if options.label_words or (isinstance(earlier, Classification) and options.template == earlier.template):
        return "classification"
    if isinstance(earlier, MultiLabel) and column_key(earlier.label_column) == column_key(label.name):
        return "multi_label"
    is_answer = label.is_named(guess.ANSWER_NAMES - {"target"})
    if label.is_quantity and not is_answer:
        return "regression"
    is_label = label.is_named(guess.LABEL_NAMES | guess.CATEGORY_NAMES)
    if not is_label and _would_be_altered(table, roles):
        return "generation"
    if not is_answer and (is_label or label.length <= 8) and label.has_several_labels:
        return "multi_label"
    is_nested = any(isinstance(cell, list | dict) for cell in label.cells)
    is_constant = label.distinct == 1 and len(label.cells) > 1 and not is_answer  # one class, which is refused
    if is_label or is_constant or (label.is_categorical and not is_nested):
        return "classification"
    return "generation"


def _would_be_altered(table: Table, roles: _Roles) -> bool:
    """Whether making labels of a few recurring answers would lose their layout, their reasoning or their chat."""
    texts = {as_text(cell) for cell in roles.label.cells if isinstance(cell, str)}
    if not roles.label.is_named(guess.ANSWER_NAMES):
        is_indented = any(re.search(r"\n[ \t]", text) for text in texts)
        return is_indented or sum("\n" in text for text in texts) > len(texts) / 2
    has_layout = any(re.search(r"[\n\t]|</think>|^[{\[]", text) for text in texts)
    is_chat = any(column.is_conversation or column.words == ("instruction",) for column in roles.inputs)
    has_surroundings = any(column_key(name) in (*SYSTEM_COLUMNS, "history", "tools") for name in table.columns)
    is_reply = roles.label.words in (("completion",), ("output",), ("response",), ("reply",))
    has_sentences = any(len(text.split()) > _LONGEST_LABEL or "  " in text for text in texts)
    return has_layout or (is_chat and has_surroundings) or (is_reply and has_sentences)


def _targets(table: Table, label: Column) -> list[float]:
    texts = [as_text(lookup(row, label.name)) for row in table.rows]
    marked = [text for text in texts if "," in text]
    if marked and all(re.search(r"(?<![\d.,])[1-9]\d{0,2},\d{3}(?![\d.,])", text) for text in marked):
        raise QuZOError(
            f"{table.place(texts.index(marked[0]) + 1)}: the comma in {marked[0][:20]!r} could mark thousands or "
            "decimals. Save the column without thousands separators, or with a decimal point."
        )
    return [number for number in map(as_number, texts) if number is not None]
