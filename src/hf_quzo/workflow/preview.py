"""Shows what was read and inferred, so that a wrong guess is seen before any time is spent on it."""

from collections import Counter
from collections.abc import Callable
from textwrap import indent

from hf_quzo.tasks import Classification, Example, MultiLabel, MultipleChoice, Preference
from hf_quzo.tasks.cells import listed
from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.data import Data, count_reasons

_LABELS_SHOWN = 12


def describe(data: Data, *, in_full: bool = False, as_read: Callable[[int], list[str]] = lambda _: []) -> str:
    """`as_read` gives the first rows as tokens decode, where that says more than the examples do."""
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
    if isinstance(task, MultiLabel):
        lines.append(f"Labels    {listed(task.labels, 100 if in_full else _LABELS_SHOWN)}")
    if isinstance(task, Classification):
        lines += _label_counts(data, task, None if in_full else _LABELS_SHOWN)
    lines += losses(data.dropped, data.truncated) + [f"Note      {note}" for note in data.notes]
    if in_full:
        texts = as_read(3)
        lines += ["", "What is taught is between ⟦ and ⟧."] * bool(texts)
        texts = texts or [_rendered(example, isinstance(task, MultipleChoice)) for example in data.train[:3]]
        sides = (", chosen", ", rejected") if isinstance(task, Preference) and len(texts) % 2 == 0 else ("",)
        for index, text in enumerate(texts):
            lines += [
                "",
                f"Example {index // len(sides) + 1}{sides[index % len(sides)]}",
                indent(clipped(text, 4000), "  "),
            ]
    return "\n".join(lines)


def losses(dropped: Counter[str], truncated: int, verb: str = "Dropped") -> list[str]:
    lines = [f"{verb:<10}{dropped.total():,} rows: {count_reasons(dropped)}"] if dropped else []
    return lines + [f"Truncated {truncated:,} rows, in their early turns or longest text (--max_length)"] * bool(
        truncated
    )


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
