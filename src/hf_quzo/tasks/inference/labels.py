"""The classes of a task and their words, with those of an earlier task that it continues."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import as_nested, as_number, as_text, column_key, label_key, listed, lookup, split_labels
from hf_quzo.tasks.classification import MAX_CLASSES, Classification, Label, default_words, sorted_labels
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.inference.options import TaskOptions
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.template import render


def classification_task(
    table: Table,
    options: TaskOptions,
    label: Column,
    template: str,
    earlier: Task | None,
    twins: dict[str, dict[str, str]],
    common: dict[str, Any],
) -> Classification:
    """`twins` are the columns that go one to one with the labels, and may hold their names."""
    labels = _labels(table, template, label)
    names = next((names for names in twins.values() if any(map(str.isalpha, "".join(names.values())))), {})
    names = {} if label.is_verbal else names
    if isinstance(earlier, Classification) and options.task is None and _shares_classes(earlier, template, labels):
        labels, names = _with_earlier_classes(table, earlier, labels, names)
    words = _words(table, options, label, labels, names)
    return Classification(template=template, labels=labels, label_words=words, **common)


def multi_label_task(
    table: Table, options: TaskOptions, label: Column, template: str, earlier: Task | None, common: dict[str, Any]
) -> MultiLabel:
    cells = [lookup(row, label.name) for row in table.rows]
    kept = None
    if isinstance(earlier, MultiLabel) and options.task is None and earlier.template == template:
        kept = earlier
    lists = list(filter(None, map(split_labels, cells)))
    items = [item for items in lists for item in items]
    lengths = set(map(len, lists))
    multi_hot = len(lengths) == 1 and max(lengths) > 1 and set(map(label_key, items)) <= {"0", "1"}
    found = range(max(lengths)) if multi_hot else items
    labels = sorted_labels([*kept.labels, *found] if kept else found)
    names = dict(zip(map(label_key, kept.labels), kept.label_words, strict=True)) if kept else {}
    separator = _separator(cells)
    words = _words(table, options, label, labels, names)
    return MultiLabel(
        template=template, labels=labels, label_words=words, separator=separator, multi_hot=multi_hot, **common
    )


def _separator(cells: list[Any]) -> str | None:
    """What the first cell with several labels has between them. None where cells are lists."""
    nested = list(map(as_nested, cells))
    for cell in nested:
        if isinstance(cell, str) and (found := re.search(r"[,;|\n] ?", cell)):
            return found[0]
    return None if any(isinstance(cell, list) for cell in nested) else ", "


def continuing(table: Table, options: TaskOptions, earlier: Classification) -> TaskOptions:
    """Rows with the columns that a classifier was tuned on are prompted as it is used to."""
    columns = set(map(column_key, table.columns))
    label = options.label_column or earlier.label_column
    if column_key(label) != column_key(earlier.label_column) or options.template or options.text_columns:
        return options
    if not {column_key(name.partition(".")[0]) for name in (*earlier.input_columns, label)} <= columns:
        return options
    return replace(options, template=earlier.template, label_column=label)


def _shares_classes(earlier: Classification, template: str, labels: tuple[Label, ...]) -> bool:
    """Two tasks that both count their classes from 0 need have nothing else in common."""
    shared = set(map(label_key, earlier.labels)) & set(map(label_key, labels))
    return template == earlier.template or any(as_number(key) is None for key in shared)


def _with_earlier_classes(
    table: Table, earlier: Classification, labels: tuple[Label, ...], names: dict[str, str]
) -> tuple[tuple[Label, ...], dict[str, str]]:
    known = dict(zip(map(label_key, earlier.labels), earlier.label_words, strict=True))
    if absent := [label for label in earlier.labels if label_key(label) not in set(map(label_key, labels))]:
        table.notes.append(
            f"has no rows of {listed(absent)}, which the model keeps as classes but may come to neglect; "
            "--task classification starts a new task"
        )
    return sorted_labels([*earlier.labels, *labels]), names | known


def _labels(table: Table, template: str, label: Column) -> tuple[Label, ...]:
    cells = [lookup(row, label.name) for row in table.rows if any(render(template, row).values)]
    if any(isinstance(cell, list | dict) and len(cell) > 1 for cell in cells):
        raise QuZOError(f"The column {label.name!r} holds several labels in a row. Give --task multi_label.")
    if label.name in table.class_names:
        return tuple(range(len(table.class_names[label.name])))
    labels = sorted_labels(cells)
    if len(labels) > MAX_CLASSES or len(labels) > max(20, 0.8 * len(cells)):
        raise QuZOError(
            f"The column {label.name!r} has {len(labels):,} different values in {len(cells):,} rows, too many for "
            f"classes (the limit is {MAX_CLASSES:,}). Group them, or give --label_column or --task generation."
        )
    if merged := len(set(filter(None, map(as_text, cells)))) - len(labels):
        table.notes.append(f"merged {merged} spellings of labels that differ only in case, spacing or a full stop")
    return labels


def _words(
    table: Table, options: TaskOptions, label: Column, labels: tuple[Label, ...], names: dict[str, str]
) -> tuple[str, ...]:
    """`names` are words that some labels already have, by the labels' keys."""
    names = {str(index): name for index, name in enumerate(table.class_names.get(label.name, ()))} | names
    words = default_words(names.get(label_key(label)) or label for label in labels)
    if isinstance(options.label_words, Mapping):
        given = {label_key(name): as_text(word) for name, word in options.label_words.items()}
        if unknown := given.keys() - set(map(label_key, labels)):
            raise QuZOError(f"There is no label {listed(sorted(unknown))}. The labels are {listed(labels)}.")
        return tuple(given.get(label_key(name), word) for name, word in zip(labels, words, strict=True))
    if options.label_words:
        return tuple(map(as_text, options.label_words))
    if not any(character.isalpha() for word in words for character in word):
        table.notes.append("the labels are numbers; a model learns faster if --label_words says what they mean")
    return words
