"""A run's rows: read, turned into examples, split, and accounted for."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import (
    Classification,
    Corpus,
    Example,
    Table,
    Task,
    TaskOptions,
    hold_out,
    infer_task,
    load_task,
    take_shots,
)
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source
from hf_quzo.tasks.files.documents import Passage, passages_of
from hf_quzo.tasks.files.table import have_like_columns, joined
from hf_quzo.tasks.inference.options import FOR_ANY_DATA
from hf_quzo.tasks.material import Material, read_material
from hf_quzo.tasks.mixing import as_chats, chat_task, text_example
from hf_quzo.tasks.task import without_detail

TRAINING_DATA = "the training data"

_FEWEST_TO_SPLIT = 10  # chats beside documents, whose questions are scored in any case
_ADJUSTABLE = {"label_column", *FOR_ANY_DATA}  # these leave a saved task's prompt as it is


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
    passages: list[Passage] = field(default_factory=list)  # of documents; their text is among the training examples
    asks_questions: bool = False  # is the model yet to write questions on them?

    def copy(self) -> "Data":
        return replace(self, dropped=self.dropped.copy(), notes=self.notes.copy())

    def examples_of(self, table: Table) -> list[Example]:
        """The table's examples. Its notes and its dropped rows are added to the account."""
        for column in [*self.task.input_columns, self.task.label_column]:
            table.column(column)
        return self._accounted(table, *self.task.examples(table.rows, table.place))

    def chats_of(self, table: Table) -> list[Example]:
        """Likewise for a table of any form that can be mixed with chats."""
        return self._accounted(table, *as_chats(table))

    def learn_text_alone(self) -> None:
        """For a model that cannot chat: the passages become a corpus."""
        length = self.task.max_length or Corpus.max_length
        self.task = Corpus(template="{text}", label_column="text", max_length=length, max_new_tokens=64)
        if not self.held_out:
            self.train, self.held_out = hold_out(self.train)
        self.passages = []

    def _accounted(self, table: Table, examples: list[Example], dropped: Counter[str]) -> list[Example]:
        if not examples:
            raise QuZOError(f"No row of {table.name} can be used: {count_reasons(dropped)}.")
        self.dropped += dropped
        self.notes += [f"{table.name}: {note}" for note in table.notes]
        return examples

    def digest(self) -> str:
        """Of the examples, by which a run knows its data again."""
        digest = hashlib.sha256()
        for passage in self.passages:
            digest.update(repr(passage).encode())
        for example in (*self.train, None, *self.held_out):
            digest.update(repr(example).encode())
            if example and (hidden := example.chat or example.target):
                digest.update(repr(hidden).encode())
            if example and example.chat and example.target:
                digest.update(repr((example.target, example.target.chat)).encode())
        return digest.hexdigest()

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
    """The task, with the examples to train on and those to score.

    Args:
        source: Anything that `read_splits` takes, documents, or a list of files and folders.
        eval_source: The rows to score. Unset, the source's validation split, or else a tenth of it.
        options: What the user has settled about the task.
        task_file: A saved task, in place of inferring one.
        shots: Train on only this many rows of each class.
        seed: For choosing those.
        earlier: The task that the model was tuned on.
    """
    saved = adjusted(load_task(task_file), options) if task_file else None
    material = read_material(source, options, saved)
    if material.passages or not have_like_columns(material.tables):
        data = _mixed(material, eval_source, options, saved)
    else:
        data = _of_one_kind(material, eval_source, options, saved, earlier)
    if shots is not None:
        data.train = take_shots(data.train, shots, per_class=isinstance(data.task, Classification), seed=seed)
    return data


def _of_one_kind(
    material: Material, eval_source: Source | None, options: TaskOptions, saved: Task | None, earlier: Task | None
) -> Data:
    table = joined(material.tables)
    task = saved or infer_task(table, options, earlier)
    data = Data(task, len(table.rows), notes=material.notes, encoding=table.style.encoding)
    data.train = data.examples_of(table)
    held_out = joined(material.held_out) if material.held_out else None
    if eval_source is not None:
        held_out = rows_to_score(eval_source, task, options.encoding)
    elif held_out is not None and not _has_answers(held_out, task):
        data.notes.append(f"{held_out.name}: has no usable answers, so it is not scored")
        held_out = None
    if held_out is None:
        data.train, data.held_out = hold_out(data.train)
    else:
        _score_on(data, data.examples_of(held_out), held_out.name)
    return data


def _mixed(material: Material, eval_source: Source | None, options: TaskOptions, saved: Task | None) -> Data:
    """Documents, or tables in several forms. Each table's form is inferred."""
    settled = sorted(options.given.keys() - FOR_ANY_DATA)
    if saved or settled:
        raise QuZOError(
            f"{listed(settled or ['task_file'])} is for one kind of table, and the data has documents or several "
            "kinds. Leave it out."
        )
    rows = len(material.passages) + sum(len(table.rows) for table in material.tables)
    data = Data(chat_task(options), rows, notes=material.notes, passages=material.passages)
    examples = [example for table in material.tables for example in data.chats_of(table)]
    data.train = [example for example in examples if example.chat is not None]
    data.passages += [part for example in examples if example.chat is None for part in passages_of(example.answer)]
    scored = material.held_out
    if eval_source is not None:
        scored = [read_material(eval_source, TaskOptions(encoding=options.encoding)).one_table()]
    if scored:
        chats = [example for table in scored for example in data.chats_of(table) if example.chat is not None]
        if not chats:
            raise QuZOError(f"{scored[0].name} has no questions to score on. Give chats, or prompts with answers.")
        _score_on(data, chats, scored[0].name)
    elif len(data.train) >= _FEWEST_TO_SPLIT or not data.passages:
        data.train, data.held_out = hold_out(data.train)
    data.train += map(text_example, data.passages)
    return data


def _score_on(data: Data, examples: list[Example], name: str) -> None:
    data.held_out = examples
    data.held_out_from = name
    trained_on = {(example.prompt, example.candidates) for example in data.train}
    if seen := sum((example.prompt, example.candidates) in trained_on for example in examples):
        data.notes.append(f"{name}: {seen} rows are also training rows, which flatters the score")


def prepare_evaluation(source: Source, options: TaskOptions, saved: Task | None) -> Data:
    material = read_material(source, options, saved, saved.input_columns if saved else ())
    table = material.one_table()
    task = saved or infer_task(joined(material.tables), options)
    data = Data(task, len(table.rows), held_out_from=table.name, encoding=table.style.encoding)
    data.held_out = data.examples_of(table)
    return data


def rows_to_score(source: Source, task: Task, encoding: str | None = None) -> Table:
    """The validation split, if the source has one, or else all of it."""
    return read_material(source, TaskOptions(encoding=encoding), task, task.input_columns).one_table()


def only_adjusts(options: TaskOptions) -> bool:
    return options.given.keys() <= _ADJUSTABLE


def adjusted(task: Task, options: TaskOptions) -> Task:
    given = options.given
    if fixed := sorted(given.keys() - _ADJUSTABLE):
        raise QuZOError(f"A task file settles {listed(fixed)}. Leave that out, or edit a copy of the file.")
    return replace(task, **{name: value for name, value in given.items() if hasattr(task, name)})


def count_reasons(dropped: Counter[str]) -> str:
    reasons = [f"{count:,} with {reason}" for reason, count in dropped.most_common(5)]
    rest = dropped.total() - sum(count for _, count in dropped.most_common(5))
    if rest:
        reasons.append(f"{rest:,} others")
    return ", ".join(reasons)


def _has_answers(table: Table, task: Task) -> bool:
    return bool(task.examples(table.rows, table.place)[0])  # a benchmark's test split often hides them
