"""The user's own rows, each text once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Classification, Example, MultipleChoice, Task, TaskOptions, UnusableRow, infer_task
from hf_quzo.tasks.cells import Row, label_key
from hf_quzo.tasks.files import Source, read_splits
from hf_quzo.wording import counted
from hf_quzo.workflow.files.data import count_reasons
from hf_quzo.workflow.reports.preview import losses


@dataclass(frozen=True)
class PrivateData:
    task: Task
    rows: Mapping[Example, Row]  # each example, with the row that it was made of
    dropped: Counter[str]  # by reason
    repeated: int
    notes: list[str]

    @property
    def examples(self) -> list[Example]:
        return list(self.rows)

    @property
    def has_classes(self) -> bool:
        return isinstance(self.task, Classification)

    def describe(self) -> str:
        lines = [f"Template  {self.task.template!r}", *losses(self.dropped, 0)]
        if self.repeated:
            lines.append(
                f"Merged    {counted(self.repeated, 'row')} with a repeated text, which leaves {len(self.rows):,}"
            )
        lines += [f"Note      {note}" for note in self.notes]
        return "\n".join(lines)

    def summary(self) -> dict[str, Any]:
        """Counts alone, since the reason for dropping a row can quote it."""
        return {"rows": len(self.rows), "dropped": self.dropped.total(), "repeated": self.repeated}


def read_private(source: Source, options: TaskOptions) -> PrivateData:
    table = read_splits(source, encoding=options.encoding)[0]
    task = infer_task(table, options)
    if not isinstance(task, Classification | MultipleChoice):
        kind = task.kind.replace("_", " ")
        raise QuZOError(f"Black-box tuning takes classification or multiple choice, not {kind}. Use `quzo train`.")
    usable = []
    dropped: Counter[str] = Counter()
    for row in table.rows:
        try:
            usable.append((task.example(row), row))
        except UnusableRow as reason:
            dropped[str(reason)] += 1
    if not usable:
        raise QuZOError(f"No row of {table.name} can be used: {count_reasons(dropped)}.")
    row_of = dict(usable)
    rows = {example: row_of[example] for example in without_repeats(example for example, _ in usable)}
    notes = [f"{table.name}: {note}" for note in table.notes]
    return PrivateData(task, rows, dropped, len(usable) - len(rows), notes)


def without_repeats(examples: Iterable[Example]) -> list[Example]:
    """One example of each text, with its commonest answer.

    A repeat could be both searched on and held out, and would make an interval look narrower than it is.
    """
    repeats: defaultdict[tuple[str, ...], list[Example]] = defaultdict(list)
    for example in examples:
        values = map(label_key, example.prompt.values)
        candidates = sorted(map(label_key, example.candidates))
        repeats[*values, *candidates].append(example)
    return [_commonest(group) for group in repeats.values()]


def _commonest(examples: list[Example]) -> Example:
    counts = Counter(example.answer for example in examples)
    return max(examples, key=lambda example: counts[example.answer])
