"""Shows what was read and inferred, so that a wrong guess is seen before any time is spent on it."""

from collections import Counter
from textwrap import indent

from hf_quzo.tasks import Classification, Example, MultipleChoice
from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.data import Data, count_reasons

_LABELS_SHOWN = 12


def describe(data: Data, *, in_full: bool = False) -> str:
    task = data.task
    scored = f"{len(data.held_out):,} to score, from {data.held_out_from}"
    lines = [
        f"Task      {task.kind.replace('_', ' ')}, with the answers in {task.label_column!r}",
        f"Template  {task.template!r}",
        f"Rows      {data.rows:,} read as {data.encoding}; "
        + (f"{len(data.train):,} to train on; " if data.train else "")
        + scored,
    ]
    if isinstance(task, MultipleChoice):
        lines.append(f"Options   {', '.join(task.choice_columns)}, named by {task.answer_format}")
    if isinstance(task, Classification):
        lines += _label_counts(data, task, None if in_full else _LABELS_SHOWN)
    lines += losses(data.dropped, data.truncated) + [f"Note      {note}" for note in data.notes]
    if in_full:
        for number, example in enumerate(data.train[:3], 1):
            lines += ["", f"Example {number}", indent(_rendered(example, isinstance(task, MultipleChoice)), "  ")]
    return "\n".join(lines)


def losses(dropped: Counter[str], truncated: int, verb: str = "Dropped") -> list[str]:
    lines = [f"{verb:<10}{dropped.total():,} rows: {count_reasons(dropped)}"] if dropped else []
    return lines + [f"Truncated {truncated:,} rows, in their longest text (--max_length)"] * bool(truncated)


def _label_counts(data: Data, task: Classification, limit: int | None) -> list[str]:
    train, held_out = (Counter(example.gold for example in rows) for rows in (data.train, data.held_out))
    names = [
        clipped(str(label) if str(label) == word else f"{label} -> {word}", 60)
        for label, word in zip(task.labels, task.label_words, strict=True)
    ]
    width = max(map(len, names))
    lines = [f"Labels    {len(names):<{width}}   train  scored"]
    lines += [f"          {name:<{width}} {train[i]:>7,} {held_out[i]:>7,}" for i, name in enumerate(names[:limit])]
    hidden = len(names) - len(lines) + 1
    return lines + [f"          and {hidden} more (--dry_run lists them)"] * bool(hidden)


def _rendered(example: Example, with_options: bool) -> str:
    lines = [clipped(str(example.prompt), 800)]
    if with_options:
        lines += [f"{'=>' if i == example.gold else '  '} {clipped(o, 200)}" for i, o in enumerate(example.candidates)]
    return "\n".join(lines if with_options else [*lines, f"=> {clipped(example.answer, 400)}"])
