"""Tasks in which replies are judged and not copied: by a mark in the data, or by a reward."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import listed, lookup
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.feedback import Feedback, is_unmarked, mark_key, read_mark
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import Generation, read_references
from hf_quzo.tasks.inference.options import TaskOptions
from hf_quzo.tasks.inference.prompts import placeholder
from hf_quzo.tasks.inference.writing import generation_fields, is_chatty, without_surroundings
from hf_quzo.tasks.reward_specs import AGAINST_ANSWERS, digest_of
from hf_quzo.tasks.rewarded import Rewarded
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.template import parse

Rows = list[dict[str, Any]]

_PROMPT_NAMES = (
    "prompt",
    "instruction",
    "question",
    "query",
    "user",
    "human",
    "request",
    "problem",
    "input",
    "message",
)
_REPLY_NAMES = frozenset({"completion", "response", "reply", "output", "answer", "assistant", "bot", "ai"})
_FEEDBACK_WORDS = frozenset(
    {"feedback", "thumb", "thumbs", "rating", "rated", "vote", "reaction", "liked", "like", "helpful", "good"}
    | {"desirable", "kto", "approved", "accepted", "mark"}
)
_CLASS_WORDS = frozenset({"label", "score"})  # which beside a question and an answer may be a class to predict
_CLASS_MARKS = frozenset({"0", "1", "yes", "no", "positive", "negative", "correct", "incorrect"})
_LEAST_READABLE = 0.9  # of a column's marks
_NEW_TOKENS = 128
_SPARE_TOKENS = 16


def feedback_task(table: Table, options: TaskOptions, rows: Rows, earlier: Task | None) -> Generation | None:
    """Where every reply is marked good, they are simply learnt."""
    is_asked = options.task == "feedback"
    if not is_asked and (options.task or options.label_words or options.choice_columns):
        return None
    columns = [guess.describe(name, rows) for name in table.columns]
    reply = _reply_column(table, options, columns, rows)
    marks = [column for column in columns if reply and column != reply and _holds_marks(column)]
    named = [column for column in marks if _names_feedback(column, reply, columns)]
    mark = next(iter(named or (marks if is_asked else ())), None)
    if reply is None or mark is None or (not is_asked and options.label_column and not _is_reply(reply)):
        _explain_no_feedback(table, columns, reply, is_asked)
        return None
    inputs = _prompt_columns(table, options, [column for column in columns if column not in marks], reply, rows)
    chat = options.template is None and (is_chatty(earlier) or reply.words != ("completion",))
    fields = generation_fields(table, options, inputs, reply, chat)
    cells = [lookup(row, mark.name) for row in table.rows]
    neutral = ("0",) if "-1" in map(mark_key, cells) else ()
    found = {read_mark(cell, neutral) for cell in cells}
    if True not in found:
        raise QuZOError(
            f"No reply is marked good in {mark.name!r}, and bad ones alone cannot say what to write. Add some good "
            "ones, or give --task generation if that column is no feedback."
        )
    if found == {True}:
        return Generation(**fields)
    fields["single_line"] = False
    return Feedback(**fields, mark_column=mark.name, neutral_marks=neutral)


def _is_reply(column: Column) -> bool:
    return column.is_named(_REPLY_NAMES) or (column.words[-1:] == ("text",) and column.words[0] in _REPLY_NAMES)


def _reply_column(table: Table, options: TaskOptions, columns: list[Column], rows: Rows) -> Column | None:
    if options.label_column is not None:
        return guess.describe(table.column(options.label_column), rows)
    replies = [column for column in columns if _is_reply(column) and column.cells]
    chats = [column for column in columns if column.is_conversation]
    return min(replies, key=lambda column: len(column.words), default=chats[-1] if chats else None)


def _holds_marks(column: Column) -> bool:
    marks = [read_mark(cell) for cell in column.cells if not is_unmarked(cell)]
    return bool(marks) and marks.count(None) <= (1 - _LEAST_READABLE) * len(marks)


def _names_feedback(mark: Column, reply: Column | None, columns: list[Column]) -> bool:
    if not _FEEDBACK_WORDS.isdisjoint(mark.words):
        return True
    if reply is None or not mark.is_named(_CLASS_WORDS):
        return False
    keys = set(map(mark_key, mark.cells))
    is_trls_form = reply.words == ("completion",) or any(column.is_conversation for column in columns)
    could_be_a_class = keys <= _CLASS_MARKS or (keys <= {"true", "false"} and reply.is_named(frozenset({"answer"})))
    return is_trls_form or not could_be_a_class


def _explain_no_feedback(table: Table, columns: list[Column], reply: Column | None, is_asked: bool) -> None:
    remedy = "Write each mark as good or bad, up or down, true or false, or 1 or 0."
    if is_asked and reply is None:
        raise QuZOError(f"Cannot tell which of {listed(table.columns)} holds the replies. Give --label_column.")
    if is_asked:
        raise QuZOError(f"None of the columns {listed(table.columns)} marks the replies as good or bad. {remedy}")
    for column in columns:
        if reply and _is_reply(reply) and column.is_categorical and not _FEEDBACK_WORDS.isdisjoint(column.words):
            table.notes.append(f"{column.name!r} is not read as feedback on the replies. {remedy.rstrip('.')}")


def rewarded_task(table: Table, options: TaskOptions, rows: Rows) -> Rewarded:
    """A prompt is a user's turn, unless a template lays it out."""
    specs = options.reward_specs
    digest = digest_of(specs)
    if options.task not in (None, "generation"):
        raise QuZOError(f"A reward judges generated text, and the task is {options.task}. Leave out --task.")
    columns = [guess.describe(name, rows) for name in table.columns]
    needs_answers = any(spec in AGAINST_ANSWERS for spec in specs)
    answer = _answer_column(table, options, columns, rows)
    if needs_answers and answer is None:
        raise QuZOError(f"--reward needs right answers. Name one of {listed(table.columns)} with --label_column.")
    inputs = _prompt_columns(table, options, columns, answer, rows)
    answers = []
    if needs_answers and answer is not None:
        answers = [text for row in table.rows for text in read_references(lookup(row, answer.name))]
    longest = max((len(text.encode()) + _SPARE_TOKENS for text in answers), default=_NEW_TOKENS)
    chat = options.template is None or inputs[0].is_conversation
    return Rewarded(
        template=options.template or "\n\n".join(map(placeholder, inputs)),
        label_column=answer.name if needs_answers and answer else inputs[0].name,
        chat=chat,
        single_line=not chat and bool(answers) and not any("\n" in text for text in answers),
        max_length=options.max_length,
        max_new_tokens=options.max_new_tokens or (longest if answers and longest < 4 * _NEW_TOKENS else _NEW_TOKENS),
        rewards=specs,
        rewards_digest=digest,
        needs_answers=needs_answers,
        reward_weights=None if options.reward_weights is None else tuple(options.reward_weights),
        beta=options.beta or 0.0,
    )


def _answer_column(table: Table, options: TaskOptions, columns: list[Column], rows: Rows) -> Column | None:
    if options.label_column is not None:
        return guess.describe(table.column(options.label_column), rows)
    names = guess.ANSWER_NAMES | guess.LABEL_NAMES | guess.CATEGORY_NAMES | {"solution", "expected", "truth"}
    named = [column for column in columns if column.is_named(names)]
    chats = [column for column in columns if column.is_conversation]
    return min(named, key=lambda column: not column.is_named(guess.ANSWER_NAMES), default=chats[-1] if chats else None)


def _prompt_columns(
    table: Table, options: TaskOptions, columns: list[Column], answer: Column | None, rows: Rows
) -> list[Column]:
    """By name where there is one, since a log's other texts, such as a user's comment, were never in the prompt."""
    named = parse(options.template)[1] if options.template else options.text_columns or ()
    if named:
        return [guess.describe(table.column(name), rows) for name in named]
    free = without_surroundings([column for column in columns if column != answer and column.cells])
    chats = [column for column in (*free, answer) if column and column.is_conversation and column.words != ("history",)]
    if chats:
        return chats[:1]
    for name in _PROMPT_NAMES:
        if prompts := [column for column in free if column.is_named(frozenset({name})) and not _is_aside(column)]:
            prompt = min(prompts, key=lambda column: len(column.words))
            details = [column for column in free if column.words in (("input",), ("context",)) and column != prompt]
            return [prompt, *details]
    found = guess.find_input_columns([column for column in free if not _is_aside(column)], rows)
    if not found:
        raise QuZOError(f"Found no prompt among the columns {listed(table.columns)}. Name it with --text_columns.")
    return found


def _is_aside(column: Column) -> bool:
    """A system prompt, a remark on the reply, or who wrote."""
    is_a_name = column.words == ("user",) and column.length < 2
    return is_a_name or not {"system", "comment", "reason", "note", *_FEEDBACK_WORDS}.isdisjoint(column.words)
