"""A run's rows: read, turned into examples, split, and accounted for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Classification, Example, Table, Task, TaskOptions, hold_out, infer_task, load_task, take_shots
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source, read_splits
from hf_quzo.tasks.files.packing import read_paragraphs, suffix_of
from hf_quzo.tasks.task import without_detail

TRAINING_DATA = "the training data"

_ADJUSTABLE = {"label_column", "max_length", "max_new_tokens", "encoding"}  # these leave a saved task's prompt as it is


@dataclass
class Data:
    task: Task
    rows: int  # read from the training data
    train: list[Example] = field(default_factory=list)
    held_out: list[Example] = field(default_factory=list)
    held_out_from: str = TRAINING_DATA
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    notes: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    unread: int = 0  # training examples that the run is too short to reach
    sequences: int = 0  # that the training examples made
    replies: int = 0  # in chats, those that are supervised

    def examples_of(self, table: Table) -> list[Example]:
        """The table's examples. Its notes and its dropped rows are added to the account."""
        for column in [*self.task.input_columns, self.task.label_column]:
            table.column(column)
        examples, dropped = self.task.examples(table.rows, table.place)
        if not examples:
            raise QuZOError(f"No row of {table.name} can be used: {count_reasons(dropped)}.")
        self.dropped += dropped
        self.notes += [f"{table.name}: {note}" for note in table.notes]
        return examples

    def summary(self) -> dict[str, Any]:
        """For results.json, which may be published, so it quotes no cell."""
        dropped: Counter[str] = Counter()
        for reason, count in self.dropped.items():
            dropped[without_detail(reason)] += count
        return {
            "rows": self.rows,
            "labels": list(getattr(self.task, "labels", ())),
            "train_rows": len(self.train),
            "held_out_rows": len(self.held_out),
            "unread_rows": self.unread,
            "replies": self.replies,
            "dropped": dict(dropped),
            "truncated": self.truncated,
            "encoding": self.encoding,
        }


def take_task_options(options: dict[str, Any]) -> TaskOptions:
    """Moves the task's own options out of a command's keyword arguments."""
    return TaskOptions(**{option.name: options.pop(option.name, None) for option in fields(TaskOptions)})


def prepare_training(
    source: Source,
    eval_source: Source | None,
    options: TaskOptions,
    task_file: str | Path | None = None,
    shots: int | None = None,
    seed: int = 0,
    earlier: Task | None = None,
) -> Data:
    saved = adjusted(load_task(task_file), options) if task_file else None
    table, held_out = _read(source, options, saved)
    data = Data(saved or infer_task(table, options, earlier), len(table.rows), encoding=table.style.encoding)
    data.train = data.examples_of(table)
    if eval_source is not None:
        held_out = rows_to_score(eval_source, data.task, options.encoding)
    elif held_out is not None and not _has_answers(held_out, data.task):
        data.notes.append(f"{held_out.name}: has no usable answers, so it is not scored")
        held_out = None
    if held_out is None:
        data.train, data.held_out = hold_out(data.train)
    else:
        data.held_out, data.held_out_from = data.examples_of(held_out), held_out.name
        trained_on = {(example.prompt, example.candidates) for example in data.train}
        if seen := sum((example.prompt, example.candidates) in trained_on for example in data.held_out):
            data.notes.append(f"{held_out.name}: {seen} rows are also training rows, which flatters the score")
    if shots is not None:
        data.train = take_shots(data.train, shots, per_class=isinstance(data.task, Classification), seed=seed)
    return data


def prepare_evaluation(source: Source, options: TaskOptions, saved: Task | None) -> Data:
    if saved:
        table, task = rows_to_score(source, saved, options.encoding), saved
    else:
        first, held_out = _read(source, options)
        table, task = held_out or first, infer_task(first, options)
    data = Data(task, len(table.rows), held_out_from=table.name, encoding=table.style.encoding)
    data.held_out = data.examples_of(table)
    return data


def rows_to_score(source: Source, task: Task, encoding: str | None = None) -> Table:
    """The validation split, if the source has one, or else all of it."""
    table, held_out = _read(source, TaskOptions(encoding=encoding), task, task.input_columns)
    return held_out or table


def only_adjusts(options: TaskOptions) -> bool:
    return _given(options).keys() <= _ADJUSTABLE


def adjusted(task: Task, options: TaskOptions) -> Task:
    given = _given(options)
    if fixed := sorted(given.keys() - _ADJUSTABLE):
        raise QuZOError(f"A task file settles {listed(fixed)}. Leave that out, or edit a copy of the file.")
    return replace(task, **{name: value for name, value in given.items() if hasattr(task, name)})


def count_reasons(dropped: Counter[str]) -> str:
    reasons = [f"{count:,} with {reason}" for reason, count in dropped.most_common(5)]
    rest = dropped.total() - sum(count for _, count in dropped.most_common(5))
    if rest:
        reasons.append(f"{rest:,} others")
    return ", ".join(reasons)


def _read(
    source: Source, options: TaskOptions, task: Task | None = None, expected: Sequence[str] = ()
) -> tuple[Table, Table | None]:
    """For the task `text`, a .txt or .md file is prose, and its paragraphs are the rows."""
    path = Path(source).expanduser() if isinstance(source, str | Path) else Path()
    may_be_prose = suffix_of(path) in (".txt", ".md") and path.is_file()
    if may_be_prose and (task.kind if task else options.task) == "text":
        return read_paragraphs(path, options.encoding, task.label_column if task else "text"), None
    splits = read_splits(source, expected, options.encoding)
    if may_be_prose and task is None and splits[0].columns[0] == "column1":
        splits[0].notes.append("was read as a table without a header; if it is prose, give --task text")
    return splits


def _given(options: TaskOptions) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def _has_answers(table: Table, task: Task) -> bool:
    return bool(task.examples(table.rows, table.place)[0])  # a benchmark's test split often hides them
