"""Works out the task from a table, taking whatever the user has settled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import as_number, as_text, column_key, label_key, listed, lookup
from hf_quzo.tasks.classification import MAX_CLASSES, Classification, Label, default_words, sorted_labels
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import Generation, read_references
from hf_quzo.tasks.multiple_choice import ANSWER_FORMATS, MultipleChoice, find_answer, read_options
from hf_quzo.tasks.task import Task
from hf_quzo.tasks.task_file import KINDS
from hf_quzo.tasks.template import parse, render


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """What the user says about the task. Whatever is None is inferred."""

    task: str | None = None
    template: str | None = None
    text_columns: Sequence[str] | None = None
    label_column: str | None = None
    label_words: Sequence[str] | Mapping[Any, str] | None = None
    choice_columns: Sequence[str] | None = None
    answer_format: str | None = None
    max_length: int | None = None
    max_new_tokens: int | None = None
    encoding: str | None = None  # of text files

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in KINDS:
            raise QuZOError(f"The task must be one of {listed(KINDS)}, not {self.task!r}.")
        if self.template is not None and self.text_columns:
            raise QuZOError("A template names its own columns. Give --template or --text_columns, not both.")
        for name in ("max_length", "max_new_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise QuZOError(f"{name} must be 1 or more, not {value}.")


def infer_task(table: Table, options: TaskOptions | None = None, earlier: Task | None = None) -> Task:
    """Guesses that deserve a look are added to `table.notes`. `earlier` is the task that the model was tuned on."""
    options = options or TaskOptions()
    if isinstance(earlier, Classification) and options.task is None:
        options = _continuing(table, options, earlier)
    rows = guess.sample_rows(table)
    named = parse(options.template)[1] if options.template is not None else options.text_columns or ()
    inputs = [guess.describe(table.column(name), rows) for name in named]
    free = [guess.describe(name, rows) for name in table.columns if name not in [column.name for column in inputs]]
    choices = [table.column(name) for name in options.choice_columns or ()]
    if not choices and options.task in (None, "multiple_choice") and not options.label_words:
        choices = guess.find_choice_columns(free, rows)
    free = [column for column in free if column.name not in choices]
    label = _label_column(table, options, _naming_options(free, choices, rows) or free, rows)
    if label.name in [column.name for column in inputs] and not label.is_conversation:
        raise QuZOError(f"The prompt would give the answer away: it holds the column {label.name!r}. Take it out.")
    free = [column for column in free if column.name != label.name]
    twins = {column.name: names for column in free if (names := guess.names_for(label, column, rows))}
    twins = twins if inputs or any(column.is_verbal for column in free if column.name not in twins) else {}
    free = [column for column in free if column.name not in twins]
    table.notes += [f"{name!r} goes one to one with the labels, so it stays out of the prompt" for name in twins]
    if label.is_conversation or any(column.is_conversation for column in free):
        inputs = inputs or [next(column for column in [*free, label] if column.is_conversation)]
    inputs = inputs or guess.find_input_columns(free, rows)
    if not inputs:
        raise QuZOError(f"{table.name} has no column of text beside {label.name!r}. It needs texts and their answers.")

    kind = options.task or ("multiple_choice" if choices else _kind_for(label, options, earlier))
    if options.label_words and kind != "classification":
        raise QuZOError(f"Label words are for classification, but the task is {kind}. Leave them out.")
    if kind == "generation":
        return _generation(table, options, inputs, label)
    common: dict[str, Any] = {"label_column": label.name, "max_length": options.max_length or Task.max_length}
    if kind == "classification":
        template = options.template or _template(inputs, _heading(label) if label.words != ("column",) else "Label")
        labels = _labels(table, template, label)
        names = next((names for names in twins.values() if any(map(str.isalpha, "".join(names.values())))), {})
        names = {} if label.is_verbal else names
        if isinstance(earlier, Classification) and options.task is None and _shares_classes(earlier, template, labels):
            labels, names = _with_earlier_classes(table, earlier, labels, names)
        words = _words(table, options, label, labels, names)
        return Classification(template=template, labels=labels, label_words=words, **common)
    if not choices:
        raise QuZOError(f"Found no options among the columns {listed(table.columns)}. Name them with --choice_columns.")
    return MultipleChoice(
        template=options.template or _template(inputs, "Answer"),
        choice_columns=tuple(choices),
        answer_format=options.answer_format or _answer_format(table, choices, label),
        **common,
    )


def _continuing(table: Table, options: TaskOptions, earlier: Classification) -> TaskOptions:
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


def _label_column(table: Table, options: TaskOptions, free: list[Column], rows: list[dict[str, Any]]) -> Column:
    if options.label_column is not None:
        return guess.describe(table.column(options.label_column), rows)
    ranked = guess.rank_label_columns(free) or (free if len(free) == 1 < len(table.columns) else [])
    conversations = [column for column in free if column.is_conversation]
    if conversations and options.task != "classification":
        return next((column for column in ranked if column.is_named(guess.ANSWER_NAMES)), conversations[-1])
    if options.task == "generation":
        ranked.sort(key=lambda column: not column.is_named(guess.ANSWER_NAMES))
    if not ranked:
        raise QuZOError(
            f"Cannot tell which column of {table.name} holds the answers: it has {listed(table.columns)}. "
            "Name it with --label_column."
        )
    if len(ranked) > 1 and not ranked[0].is_named(guess.LABEL_NAMES | {"answer", "answers"}):
        others = listed(column.name for column in ranked[1:])
        table.notes.append(f"took {ranked[0].name!r} as the label; --label_column chooses another, such as {others}")
    return ranked[0]


def _kind_for(label: Column, options: TaskOptions, earlier: Task | None) -> str:
    if label.is_conversation:
        return "generation"
    if options.label_words or (isinstance(earlier, Classification) and options.template == earlier.template):
        return "classification"
    is_answer = label.is_named(guess.ANSWER_NAMES - {"target"})
    if label.is_quantity and not is_answer:
        raise QuZOError(
            f"The column {label.name!r} is a numeric target, and regression is not supported. Group its values into "
            "classes, or give --task classification to make a class of each."
        )
    is_label = label.is_named(guess.LABEL_NAMES | guess.CATEGORY_NAMES)
    if not is_answer and (is_label or label.length <= 8) and label.has_several_labels:
        raise _several_labels(label)
    is_nested = any(isinstance(cell, list | dict) for cell in label.cells)
    is_constant = label.distinct == 1 < len(label.cells) and not is_answer  # one class, which is then refused
    return "classification" if is_label or is_constant or (label.is_categorical and not is_nested) else "generation"


def _several_labels(label: Column) -> QuZOError:
    return QuZOError(
        f"The column {label.name!r} holds several labels in a row, which is not supported. Keep one in each, or give "
        "--task generation to learn them as text."
    )


def _heading(column: Column) -> str:
    words = column.name.rpartition(".")[2].replace("_", " ").strip().capitalize()
    return "Text" if column.words == ("column",) else words.replace("{", "").replace("}", "").replace("<mask>", "")


def _field(column: Column) -> str:
    if "{" in column.name or "}" in column.name:
        raise QuZOError(f"A template cannot name the column {column.name!r}. Take the braces out of its header.")
    return "{" + column.name + "}"


def _template(inputs: list[Column], answer_heading: str) -> str:
    return "".join(f"{_heading(column)}: {_field(column)}\n" for column in inputs) + f"{answer_heading}:"


def _labels(table: Table, template: str, label: Column) -> tuple[Label, ...]:
    cells = [lookup(row, label.name) for row in table.rows if any(render(template, row).values)]
    if any(isinstance(cell, list | dict) and len(cell) > 1 for cell in cells):
        raise _several_labels(label)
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


def _fits(column: Column, choices: list[str], rows: list[dict[str, Any]]) -> dict[str, float]:
    """For each answer format, the share of the column's cells that name an option of their row."""
    pairs = [(read_options(row, choices), cell) for row in rows if as_text(cell := lookup(row, column.name))]
    found = {name: sum(find_answer(*pair, name) is not None for pair in pairs) for name in ANSWER_FORMATS}
    return {name: count / max(len(pairs), 1) for name, count in found.items()}


def _naming_options(columns: list[Column], choices: list[str], rows: list[dict[str, Any]]) -> list[Column]:
    return [column for column in columns if choices and max(_fits(column, choices, rows[:100]).values()) > 0.5]


def _answer_format(table: Table, choices: list[str], label: Column) -> str:
    fits = _fits(label, choices, guess.sample_rows(table))
    best = max(fits, key=fits.__getitem__)
    if fits[best] <= 0.5:
        raise QuZOError(
            f"The column {label.name!r} does not name the options in {listed(choices)} by key, letter, position or "
            "text. Give --label_column, or another --task."
        )
    if best == "index" and fits["number"] == fits["index"]:
        raise QuZOError(
            f"The answers in {label.name!r} could count from 0 or from 1. Give --answer_format index (0) or number (1)."
        )
    return best


def _generation(table: Table, options: TaskOptions, inputs: list[Column], label: Column) -> Generation:
    answers = [text for row in table.rows for text in read_references(lookup(row, label.name))[:1]]
    is_instruction = any(column.words == ("instruction",) for column in inputs)
    chat = inputs[0].is_conversation or (is_instruction and options.template is None)
    if chat or [column.words for column in inputs] == [("prompt",)]:
        template = "\n\n".join(map(_field, inputs))
    else:
        template = _template(inputs, "Answer" if label.is_named(frozenset({"answers"})) else _heading(label))
    longest = max((len(answer.encode()) for answer in answers), default=0)
    return Generation(
        template=options.template or template,
        label_column=label.name,
        chat=chat,
        single_line=not chat and not any("\n" in answer for answer in answers),
        max_length=options.max_length or 2 * Task.max_length,
        # Few tokenizers spend more than a token on two bytes.
        max_new_tokens=options.max_new_tokens or min(longest // 2 + 8, Generation.max_new_tokens),
    )
