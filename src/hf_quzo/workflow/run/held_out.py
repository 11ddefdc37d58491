"""Turns a run's examples into tokens, keeps the account of those that did not fit, and scores a model on the rest."""

import math
import random
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Classification, Corpus, Example, Generation, Task, hold_out, score
from hf_quzo.tasks.metrics import Scores
from hf_quzo.tasks.scorers import Encoded, Scorer
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import TRAINING_DATA, Data, count_reasons

ALWAYS_ENCODED = 2_000  # training examples, which take a second or two

_FEWEST_SCORED = 200  # which give a share near 85% to five points either way
_FEWEST_A_CLASS = 5
_FEWEST_TEXTS = 100  # each has many tokens to judge by, and is slow to write
_FEWEST_IN_A_TRIAL = 32
_ROWS_READ_A_ROW_SCORED = 20
_CHUNK = 100
_SAMPLE = 200
_SPARE_TOKENS = 8
_TURN_MARKER = re.compile(r"<\|\w+\|>|<start_of_turn>|\[/?INST\]")


def encode_data(
    data: Data, scorer: Scorer, rows_needed: int | None = None, seed: int = 0
) -> tuple[list[Encoded], list[Encoded]]:
    """The training and held-out rows as tokens.

    Args:
        data: It is left with the examples that were encoded and fit, and with its task's open fields settled.
        scorer: The task's, for the model.
        rows_needed: How many rows the run will read. Of many more examples, a random sample is encoded.
        seed: For that sample.
    """
    if isinstance(scorer, CompletionScorer):
        _settle_control_tokens(data, scorer)
    enough = None
    if rows_needed is not None and len(data.train) > max(rows_needed, ALWAYS_ENCODED):
        enough = max(rows_needed, ALWAYS_ENCODED)
        data.train = random.Random(seed).sample(data.train, len(data.train))
        _thin_held_out(data, max(rows_needed, _FEWEST_SCORED))
    train = _encode_training(data, scorer, enough)
    held_out, dropped = scorer.encode_all(data.held_out)
    data.dropped += dropped
    if not held_out and not data.asks_questions:
        if data.held_out_from == TRAINING_DATA and len(data.train) > 1 and not data.passages:
            data.train, data.held_out = hold_out(data.train)  # the few that had been held out were all too long
            kept = set(map(id, data.train))
            train = [row for row in train if id(row.example) in kept]
            held_out = scorer.encode_all(data.held_out)[0]
        if not held_out:
            raise QuZOError(f"No row to score on fits the model: {count_reasons(dropped)}.")
    if not isinstance(data.task, Corpus):  # whose rows are blocks
        data.held_out = [row.example for row in held_out]
    truncated = {id(row.example) for row in train + held_out if row.context.is_truncated}
    data.truncated += len(truncated)
    if isinstance(scorer, CompletionScorer):
        _settle_answer_length(data, scorer, train + held_out)
    data.replies = sum(len(row.reply_lengths) for row in train)
    data.sequences = sum(bool(row.reply_lengths) for row in train)
    data.notes += scorer.notes()
    return train, held_out


def rows_worth_scoring(task: Task, rows: list[Encoded], rows_read: int) -> int:
    """Enough for a useful interval, and more after a long run. A very short run is a trial, and must stay short."""
    fewest = _FEWEST_TEXTS if isinstance(task, Generation) else _FEWEST_SCORED
    if isinstance(task, Classification):
        rarest = min(Counter(row.example.gold for row in rows).values())
        fewest = max(fewest, math.ceil(_FEWEST_A_CLASS * len(rows) / rarest))
    fewest = min(fewest, max(rows_read // 2, _FEWEST_IN_A_TRIAL))
    return max(fewest, rows_read // _ROWS_READ_A_ROW_SCORED)


def looks_worth_taking(rows: int, is_watched: bool) -> int:
    """At a run's states, with the last. Few rows alone show only a collapse, and one earlier state is enough for it."""
    return 4 if is_watched or rows >= _FEWEST_TEXTS else 2


def evenly_spread(rows: list[Encoded], count: int) -> list[Encoded]:
    """Up to so many of the rows, in their order, with each class's share kept."""
    if len(rows) <= count:
        return rows
    by_class = sorted(range(len(rows)), key=lambda index: rows[index].example.gold or 0)
    chosen = (by_class[place * len(rows) // count] for place in range(count))
    return [rows[index] for index in sorted(chosen)]


def score_model(
    model: Any, task: Task, scorer: Scorer, rows: list[Encoded], batch_size: int, console: Console, title: str
) -> Scores:
    with console.bar(title, len(rows), "row") as bar:
        predictions = scorer.predict(model, rows, batch_size, bar.update)
    return score(task, [row.example for row in rows], predictions)


def _encode_training(data: Data, scorer: Scorer, enough: int | None) -> list[Encoded]:
    rows: list[Encoded] = []
    dropped: Counter[str] = Counter()
    read = 0
    while read < len(data.train) and (enough is None or len(rows) < enough):
        chunk = data.train if enough is None else data.train[read : read + _CHUNK]
        encoded, reasons = scorer.encode_all(chunk, training=True)
        rows += encoded
        dropped += reasons
        read += len(chunk)
    if data.train and not rows:
        raise QuZOError(f"No row fits the model: {count_reasons(dropped)}.")
    data.dropped += dropped
    data.unread = len(data.train) - read
    if isinstance(data.task, Corpus):
        data.train = data.train[:read]
    else:
        data.train = list({id(row.example): row.example for row in rows}.values())
    return rows


def _thin_held_out(data: Data, count: int) -> None:
    """Or encoding a tenth of a large file would take longer than a short run."""
    if data.held_out_from == TRAINING_DATA and len(data.held_out) > count:
        data.held_out = random.Random(0).sample(data.held_out, count)


def _settle_control_tokens(data: Data, scorer: CompletionScorer) -> None:
    """Texts have been through a chat template if the model's control tokens open or close most of them."""
    examples: list[Example] = data.train or data.held_out
    sample = random.Random(0).sample(examples, min(len(examples), _SAMPLE))
    texts = ["".join([*example.prompt.values, example.answer]) for example in sample]
    tokenizer = scorer.encoder.text
    if scorer.task.control_tokens is None:
        is_formatted = sum(map(tokenizer.is_formatted, texts)) >= len(texts) / 2
        data.task = replace(scorer.task, control_tokens=is_formatted)
        scorer.adopt(data.task)
    markers = [marker for text in texts for marker in _TURN_MARKER.findall(text)]
    if not scorer.task.control_tokens and any(map(tokenizer.has_control_token, texts)):
        data.notes.append("some texts spell out the model's control tokens, which are read as plain text there")
    elif any(len(tokenizer.encode(marker)) > 1 for marker in set(markers)):
        data.notes.append("the texts have turn markers that this model lacks; as messages, they would get its own")


def _settle_answer_length(data: Data, scorer: CompletionScorer, rows: list[Encoded]) -> None:
    """Room for the longest answer, and a quarter more."""
    if scorer.task.max_new_tokens is None:
        if scorer.chats is None:
            longest = max(len(row.answers[0]) for row in rows)
        else:
            longest = max((length for row in rows for length in row.reply_lengths), default=0)
        data.task = replace(scorer.task, max_new_tokens=longest + longest // 4 + _SPARE_TOKENS)
        scorer.adopt(data.task)
