"""Tasks in which the model writes: generation, plain text and preferences."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import as_text, column_key, listed, lookup
from hf_quzo.tasks.chat_forms import SYSTEM_COLUMNS, unread_fields
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import Generation, read_references
from hf_quzo.tasks.inference.options import TaskOptions
from hf_quzo.tasks.inference.prompts import heading, placeholder, template_for
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.template import parse

_SURROUNDINGS = (*SYSTEM_COLUMNS, "history", "tools")
_OPENAI_SIDES = {("preferred", "output"): "chosen", ("non", "preferred", "output"): "rejected"}


def is_chatty(task: Task | None) -> bool:
    """A model that was tuned on chats goes on in its chat template."""
    return isinstance(task, Generation) and task.chat


def generation_fields(
    table: Table, options: TaskOptions, inputs: list[Column], label: Column, chat: bool
) -> dict[str, Any]:
    is_instruction = any(column.words == ("instruction",) for column in inputs)
    is_completion = [column.words for column in inputs] == [("prompt",)]
    chat |= inputs[0].is_conversation or label.is_conversation or (is_instruction and options.template is None)
    if chat or is_completion:
        template = "\n\n".join(map(placeholder, inputs))
    elif label.is_named(frozenset({"answers", "column"})):
        template = template_for(inputs, "Answer")
    else:
        template = template_for(inputs, heading(label))
    fields = {
        "template": options.template or template,
        "label_column": label.name,
        "chat": chat,
        "max_length": options.max_length,
        "max_new_tokens": options.max_new_tokens,
    }
    if chat:
        unread = unread_fields([*inputs[0].cells, *label.cells])
        if unread:
            table.notes.append(f"the messages' {listed(unread)} cannot be learnt from, and made no difference")
        return fields
    cells = [lookup(row, label.name) for row in table.rows]
    is_multiline = any("\n" in cell.strip() for cell in cells if isinstance(cell, str))
    if any(isinstance(cell, list) and len(read_references(cell)) > 1 for cell in label.cells):
        table.notes.append(f"a list in {label.name!r} holds answers that are all right, of which the first is learnt")
    answers = (text for cell in cells for text in read_references(cell)[:1])
    return fields | {
        "keeps_whitespace": is_completion or is_multiline,
        "single_line": not any("\n" in answer for answer in answers),
        "control_tokens": None if is_completion and options.template is None else False,
    }


def corpus_task(table: Table, options: TaskOptions, rows: list[dict[str, Any]]) -> Corpus | None:
    """Unless it is asked for, only where a column called text stands alone, or with nothing that could be a label."""
    if options.task not in (None, "text"):
        return None
    columns = [guess.describe(name, rows) for name in table.columns]
    texts = [column for column in columns if column.words in (("text",), ("content",), ("document",))]
    if options.task == "text":
        named = options.text_columns or ([options.label_column] if options.label_column else [])
        given = [guess.describe(table.column(name), rows) for name in named]
        texts = given or texts or guess.find_input_columns(columns, rows)
        if len(texts) != 1:
            raise QuZOError(f"Cannot tell which column of {table.name} holds the text. Name one with --text_columns.")
    else:
        names_columns = options.label_column or options.template or options.text_columns
        stands_alone = all(column in texts or column.is_bookkeeping for column in columns)
        if names_columns or not stands_alone or len(texts) != 1:
            return None
    return Corpus(
        template=placeholder(texts[0]),
        label_column=texts[0].name,
        max_length=options.max_length or Corpus.max_length,
        max_new_tokens=options.max_new_tokens or 64,
        control_tokens=None,
    )


def preference_task(
    table: Table, options: TaskOptions, rows: list[dict[str, Any]], earlier: Task | None
) -> Preference | None:
    if options.task not in (None, "preference"):
        return None
    columns = [guess.describe(name, rows) for name in table.columns]
    chosen = _column_of("chosen", columns)
    rejected = _column_of("rejected", columns)
    if chosen is None or rejected is None or (options.label_column and not options.task):
        if options.task == "preference":
            raise QuZOError(f"Preferences need the columns chosen and rejected, and these are {listed(table.columns)}.")
        return None
    named = parse(options.template)[1] if options.template else options.text_columns or ()
    free = [column for column in columns if not _side(column)]
    chat = not named and (is_chatty(earlier) or any(column_key(column.name) in SYSTEM_COLUMNS for column in free))
    free = [column for column in free if not chat or column_key(column.name) not in _SURROUNDINGS]
    inputs = [guess.describe(table.column(name), rows) for name in named]
    prompts = [column for column in free if column.words == ("prompt",)]
    details = [c for c in free if c.words in (("input",), ("context",)) and c.cells and not c.is_conversation]
    if not inputs and prompts:
        inputs = prompts + details
    inputs = inputs or [column for column in free if column.is_conversation][:1]
    if not inputs and not chosen.is_conversation:
        inputs = guess.find_input_columns(without_surroundings(free), rows)
    has_prompt = any(column.is_prose or column.is_named(guess.INPUT_NAMES) for column in inputs)
    if not named and not has_prompt and _are_transcripts(chosen, rejected, rows) and not chosen.is_conversation:
        inputs = [chosen]
    if not inputs and chosen.is_conversation:
        inputs = [chosen]
    if not inputs:
        raise QuZOError(f"{table.name} has no prompt beside its replies. Put what the two share in a column, prompt.")
    if inputs == [chosen] and not chosen.is_conversation:
        fields = generation_fields(table, options, inputs, chosen, chat=False)
        fields |= {"template": placeholder(chosen), "control_tokens": None}
    else:
        fields = generation_fields(table, options, inputs, chosen, chat)
    fields["single_line"] = False
    return Preference(**fields, rejected_column=rejected.name)


def _are_transcripts(chosen: Column, rejected: Column, rows: list[dict[str, Any]]) -> bool:
    """Whether nearly every pair begins with the same few words, as two replies by themselves do not."""

    def opening(row: dict[str, Any], column: Column) -> list[str]:
        return as_text(lookup(row, column.name)).split()[:3]

    return sum(opening(row, chosen) == opening(row, rejected) for row in rows) > 0.9 * len(rows)


def _column_of(side: str, columns: list[Column]) -> Column | None:
    """The one with the plainest name, since others such as `chosen_model` only describe it."""
    candidates = [column for column in columns if column.is_verbal and _side(column) == side]
    return min(candidates, key=lambda column: len(column.words), default=None)


def _side(column: Column) -> str | None:
    return next((side for side in ("chosen", "rejected") if side in column.words), _OPENAI_SIDES.get(column.words))


def without_surroundings(columns: list[Column]) -> list[Column]:
    """Beside an instruction, these become turns of the conversation and stay out of the template."""
    is_chat = any(column.words == ("instruction",) for column in columns)
    return [column for column in columns if not is_chat or column_key(column.name) not in _SURROUNDINGS]
