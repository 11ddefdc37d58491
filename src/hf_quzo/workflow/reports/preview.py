"""Shows what was read and inferred, so that a wrong guess is seen before any time is spent on it."""

from collections import Counter
from collections.abc import Callable
from textwrap import indent

from hf_quzo.tasks import Classification, Example, Feedback, MultiLabel, MultipleChoice, Preference, Rewarded
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.feedback import is_good
from hf_quzo.tasks.questions import statements_of
from hf_quzo.wording import counted
from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.files.data import Data, count_reasons

_LABELS_SHOWN = 12


def describe(data: Data, *, in_full: bool = False, as_read: Callable[[int], list[str]] = lambda _: []) -> str:
    """The task, and what became of the rows.

    Args:
        data: The rows, once they have been encoded.
        in_full: Also show every label, and three examples.
        as_read: Gives the first rows as their tokens decode, where that says more than the examples do.
    """
    task = data.task
    counts = [f"{data.rows:,} read as {data.encoding}"]
    if data.train:
        counts.append(f"{len(data.train):,} to train on")
    if data.held_out:
        counts.append(f"{len(data.held_out):,} to score, from {data.held_out_from}")
    if data.unread:
        counts.append(f"{data.unread:,} that so few steps would not reach (--max_steps)")
    lines = [
        f"Task      {task.kind.replace('_', ' ')}, with the answers in {task.label_column!r}",
        f"Template  {task.template!r}",
        f"Rows      {'; '.join(counts)}",
    ]
    if data.asks_questions:
        statements = sum(len(statements_of(passage)) for passage in data.passages)
        lines[0] = "Task      documents, learnt as text and as the model's own questions and answers on them"
        lines[1] = f"Passages  {len(data.passages):,}, with {statements:,} statements to ask about"
    if isinstance(task, Rewarded):
        answers = f", with the answers in {task.label_column!r}" if task.needs_answers else ""
        lines[0] = f"Task      reward, by {' and '.join(task.rewards)}{answers}"
    if isinstance(task, Feedback):
        good = sum(map(is_good, data.train + data.held_out))
        bad = len(data.train + data.held_out) - good
        lines.append(f"Marks     {good:,} good and {bad:,} bad, in {task.mark_column!r}")
    elif data.replies and not isinstance(task, Preference):
        lines.append(f"Replies   {data.replies:,} to learn, in {data.sequences:,} sequences")
    if isinstance(task, MultipleChoice):
        lines.append(f"Options   {', '.join(task.choice_columns)}, named by {task.answer_format}")
    if isinstance(task, MultiLabel):
        lines.append(f"Labels    {listed(task.labels, 100 if in_full else _LABELS_SHOWN)}")
    if isinstance(task, Classification):
        lines += _label_counts(data, task, None if in_full else _LABELS_SHOWN)
    lines += losses(data.dropped, data.truncated)
    lines += [f"Note      {note}" for note in data.notes]
    if in_full:
        lines += _examples(data, as_read(3))
    return "\n".join(lines)


def losses(dropped: Counter[str], truncated: int, verb: str = "Dropped") -> list[str]:
    lines = []
    if dropped:
        lines.append(f"{verb:<10}{counted(dropped.total(), 'row')}: {count_reasons(dropped)}")
    if truncated:
        lines.append(
            f"Truncated {counted(truncated, 'row')}: early turns, or the middle of a text, did not fit (--max_length)"
        )
    return lines


def _examples(data: Data, as_read: list[str]) -> list[str]:
    lines = ["", "What is taught is between ⟦ and ⟧."] if as_read else []
    texts = as_read or [_rendered(example, isinstance(data.task, MultipleChoice)) for example in data.train[:3]]
    sides = (", chosen", ", rejected") if as_read and isinstance(data.task, Preference) else ("",)
    for index, text in enumerate(texts):
        number, side = divmod(index, len(sides))
        mark = ", marked bad" if isinstance(data.task, Feedback) and not is_good(data.train[number]) else ""
        lines += ["", f"Example {number + 1}{sides[side]}{mark}", indent(clipped(text, 4000), "  ")]
    return lines


def _label_counts(data: Data, task: Classification, limit: int | None) -> list[str]:
    train = Counter(example.gold for example in data.train)
    held_out = Counter(example.gold for example in data.held_out)
    names = [
        clipped(str(label) if str(label) == word else f"{label} -> {word}", 60)
        for label, word in zip(task.labels, task.label_words, strict=True)
    ]
    width = max(map(len, names))
    lines = [f"Labels    {len(names):<{width}}   train  scored"]
    lines += [f"          {name:<{width}} {train[i]:>7,} {held_out[i]:>7,}" for i, name in enumerate(names[:limit])]
    hidden = len(names) - len(lines) + 1
    if hidden:
        lines.append(f"          and {hidden} more (--dry_run lists them)")
    return lines


def _rendered(example: Example, with_options: bool) -> str:
    lines = [clipped(str(example.prompt), 800)]
    if with_options:
        lines += [f"{'=>' if i == example.gold else '  '} {clipped(o, 200)}" for i, o in enumerate(example.candidates)]
    else:
        lines.append(f"=> {clipped(example.answer, 400)}")
    return "\n".join(lines)
