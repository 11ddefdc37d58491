"""Tasks in which the model writes: generation, plain text and preferences."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import listed, lookup
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import Generation, read_references
from hf_quzo.tasks.inference.options import TaskOptions
from hf_quzo.tasks.inference.prompts import heading, placeholder, template_for
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.template import parse

_SURROUNDINGS = ("system", "history", "tools")
_OPENAI_SIDES = {("preferred", "output"): "chosen", ("non", "preferred", "output"): "rejected"}
_CALL_TOKENS = 256  # for what a reply holds besides its text


def is_chatty(task: Task | None) -> bool:
    """A model that was tuned on chats goes on in its chat template."""
    return isinstance(task, Generation) and task.chat


def generation_fields(
    table: Table, options: TaskOptions, inputs: list[Column], label: Column, chat: bool
) -> dict[str, Any]:
    answers = [text for row in table.rows for text in read_references(lookup(row, label.name))[:1]]
    is_instruction = any(column.words == ("instruction",) for column in inputs)
    chat |= inputs[0].is_conversation or label.is_conversation or (is_instruction and options.template is None)
    if chat or [column.words for column in inputs] == [("prompt",)]:
        template = "\n\n".join(map(placeholder, inputs))
    else:
        template = template_for(inputs, "Answer" if label.is_named(frozenset({"answers"})) else heading(label))
    has_more = any(key in str(cell) for cell in label.cells for key in ("_call", "reasoning", "thinking")) and chat
    longest = max((len(answer.encode()) for answer in answers), default=0)
    is_completion = [column.words for column in inputs] == [("prompt",)]
    is_multiline = any("\n" in cell.strip() for row in table.rows if isinstance(cell := lookup(row, label.name), str))
    # Few tokenizers spend more than a token on two bytes.
    enough = min(longest // 2 + 8 + _CALL_TOKENS * has_more, Generation.max_new_tokens)
    return {
        "keeps_whitespace": not chat and (is_completion or is_multiline),
        "template": options.template or template,
        "label_column": label.name,
        "chat": chat,
        "single_line": not chat and not any("\n" in answer for answer in answers),
        "max_length": options.max_length or 2 * Task.max_length,
        "max_new_tokens": options.max_new_tokens or enough,
    }


def corpus_task(table: Table, options: TaskOptions, rows: list[dict[str, Any]]) -> Corpus | None:
    """Unless it is asked for, only where a column called text stands alone, or with nothing that could be a label."""
    columns = [guess.describe(name, rows) for name in table.columns] if options.task in (None, "text") else []
    texts = [column for column in columns if column.words in (("text",), ("content",), ("document",))]
    if options.task == "text":
        named = options.text_columns or ([options.label_column] if options.label_column else [])
        texts = (
            [guess.describe(table.column(name), rows) for name in named]
            or texts
            or guess.find_input_columns(columns, rows)
        )
    elif (
        options.label_column
        or options.template
        or options.text_columns
        or not all(c in texts or c.is_bookkeeping for c in columns)
    ):
        return None
    if len(texts) != 1:
        if options.task == "text":
            raise QuZOError(
                f"Cannot tell which one column of {table.name} holds the text. Name it with --text_columns."
            )
        return None
    limits: dict[str, Any] = {
        "max_length": options.max_length or Corpus.max_length,
        "max_new_tokens": options.max_new_tokens or 64,
    }
    return Corpus(template=placeholder(texts[0]), label_column=texts[0].name, **limits)


def preference_task(
    table: Table, options: TaskOptions, rows: list[dict[str, Any]], earlier: Task | None
) -> Preference | None:
    columns = [guess.describe(name, rows) for name in table.columns] if options.task in (None, "preference") else []
    replies = [column for column in columns if column.is_verbal]
    chosen, rejected = (
        min((c for c in replies if _side(c) == side), key=lambda c: len(c.words), default=None)
        for side in ("chosen", "rejected")
    )
    if chosen is None or rejected is None or (options.label_column and not options.task):
        if options.task == "preference":
            raise QuZOError(f"Preferences need the columns chosen and rejected, and these are {listed(table.columns)}.")
        return None
    named = parse(options.template)[1] if options.template else options.text_columns or ()
    free = [column for column in columns if not _side(column)]
    chat = not named and (is_chatty(earlier) or any(column.words == ("system",) for column in free))
    free = [column for column in free if not chat or column.name.lower() not in _SURROUNDINGS]
    inputs = [guess.describe(table.column(name), rows) for name in named]
    prompts = [column for column in free if column.words == ("prompt",)]
    details = [c for c in free if c.words in (("input",), ("context",)) and c.cells and not c.is_conversation]
    inputs = inputs or (prompts and prompts + details) or [c for c in free if c.is_conversation][:1]
    inputs = inputs or (
        [chosen] if chosen.is_conversation else guess.find_input_columns(without_surroundings(free), rows)
    )
    if not inputs:
        raise QuZOError(f"{table.name} has no prompt beside its replies. Put what the two share in a column, prompt.")
    fields: dict[str, Any] = generation_fields(table, options, inputs, chosen, chat) | {"single_line": False}
    return Preference(**fields, rejected_column=rejected.name)


def _side(column: Column) -> str | None:
    return next((side for side in ("chosen", "rejected") if side in column.words), _OPENAI_SIDES.get(column.words))


def without_surroundings(columns: list[Column]) -> list[Column]:
    """Beside an instruction, these become turns of the conversation and stay out of the template."""
    is_chat = any(column.words == ("instruction",) for column in columns)
    return [column for column in columns if not is_chat or column.name.lower() not in _SURROUNDINGS]
