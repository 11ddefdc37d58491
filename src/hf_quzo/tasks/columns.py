"""Guesses what each column is for, from its name and from a sample of its cells."""

import random
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hf_quzo.tasks.cells import as_nested, as_number, as_text, label_key, lookup, split_labels
from hf_quzo.tasks.chat_forms import is_conversation
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.multiple_choice import read_options

_SAMPLE_ROWS = 2_000
_CALENDAR = re.compile(
    r"\b((mon|tue|wed|thu|fri|sat|sun)(s|nes|rs?|ur)?(day)?|[ap]m|may|june?|july?|mar(ch)?|apr(il)?|aug(ust)?"
    r"|(jan|feb)(r?uary)?|(sept?|oct|nov|dec)([eo]m?ber)?)\b|(?<=\d)(st|nd|rd|th|[ap]m)\b"
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LABEL_NAMES = _words("label labels class gold")
CATEGORY_NAMES = _words(
    "category sentiment intent emotion polarity stance verdict decision topic tag tags topics categories y"
)
ANSWER_NAMES = _words("answer answers completion output response target reply summary translation highlights correct")
INSTRUCTION_NAMES = _words("instruction question query")
CONTEXT_NAMES = _words("system context contexts passage article document paragraph story premise")
_WEAK_LABEL_NAMES = _words("type team department queue genre rating stars outcome result spam")
INPUT_NAMES = INSTRUCTION_NAMES | CONTEXT_NAMES | _words("text sentence prompt input hypothesis")
REASONING_NAMES = _words("reasoning thinking thought thoughts cot")
_GIVEAWAY_NAMES = REASONING_NAMES | _words("answer explanation exp rationale solution prediction")
_BOOKKEEPING_NAMES = _words(
    "id idx index uuid date time timestamp year url split fold confidence prediction at created"
)
_OPTION_NAMES = _words("choices options endings candidates alternatives")
_OPTION_STEMS = _words("choice option opt op ending solution sol answer ans alternative candidate")


@dataclass(frozen=True)
class Column:
    """What a sample of a column looks like."""

    name: str
    words: tuple[str, ...]  # of the name
    cells: list[Any]  # those that are not empty
    distinct: int
    length: float  # of a cell, in words
    is_verbal: bool  # letters rather than numbers, dates or codes

    def is_named(self, names: frozenset[str]) -> bool:
        """By its last word: `coarse_label` is a label, and `question_type` is not a question."""
        return bool(self.words) and self.words[-1] in names

    @property
    def is_categorical(self) -> bool:
        return 2 <= self.distinct <= max(len(self.cells) / 2, 2) and self.length <= 8

    @property
    def is_prose(self) -> bool:
        is_varied = self.distinct > 0.3 * len(self.cells) or (self.length > 12 and self.distinct > 1)
        return self.is_verbal and self.length >= 3 and is_varied

    @property
    def is_bookkeeping(self) -> bool:
        return self.is_named(_BOOKKEEPING_NAMES | {"source", "meta", "metadata", "title"})

    @property
    def is_stamp(self) -> bool:
        """Whether the cells differ only in numbers and dates, as "Ticket no. 400" and "Monday 1 May at 8:10" do."""
        texts = [as_text(cell)[:200].lower() for cell in self.cells[:200]]
        shapes = {tuple(re.findall(r"[^\W\d_]+", _CALENDAR.sub(" ", text))) for text in texts}
        return all(re.search(r"\d", text) for text in texts) and len(shapes) <= min(4, len(texts) / 4)

    @property
    def is_quantity(self) -> bool:
        """Whether the cells are amounts. A few numbers that come again and again are classes."""
        numbers = list(map(as_number, self.cells))
        if not numbers or numbers.count(None) > len(numbers) / 10:  # a few may be "n/a"
            return False
        if any(number % 1 for number in numbers if number):
            return self.distinct > 10 or not self.is_categorical
        return self.distinct > 20 and not self.is_categorical and not self.is_named(ANSWER_NAMES - {"target"})

    @property
    def has_several_labels(self) -> bool:
        """Whether some cells are lists, or join labels that also stand alone or in another order."""
        if any(isinstance(cell, list) and len(cell) > 1 for cell in map(as_nested, self.cells)):
            return True
        sets = {tuple(map(label_key, split_labels(cell))) for cell in self.cells}
        joined = [labels for labels in sets if len(labels) > 1]
        alone = {labels[0] for labels in sets if len(labels) == 1}
        moves = {labels[0] for labels in joined} & {labels[-1] for labels in joined}
        if len(moves) > 1:
            return True
        if self.is_named(_words("labels tags topics categories")):
            return any(not alone.isdisjoint(labels) for labels in joined)
        return any(map(alone.issuperset, joined))

    @property
    def is_conversation(self) -> bool:
        return any(map(is_conversation, self.cells[:20]))


def names_for(label: Column, other: Column, rows: list[dict[str, Any]]) -> dict[str, str]:
    """If `other` has one value for each label and no more, as `label_text` has, those by the labels' keys."""
    pairs = {label_key(lookup(row, label.name)): as_text(lookup(row, other.name)) for row in rows}
    if not label.is_categorical or other.distinct != label.distinct or len(label.cells) < 2 * label.distinct:
        return {}
    filled = [(key, label_key(lookup(row, other.name))) for row in rows if (key := label_key(lookup(row, label.name)))]
    return pairs if all(name in ("", label_key(pairs[key])) for key, name in filled) else {}


def sample_rows(table: Table) -> list[dict[str, Any]]:
    """Rows from all through the table, which may be sorted by label."""
    count = min(len(table.rows), _SAMPLE_ROWS)
    return random.Random(0).sample(table.rows, count)


def describe(name: str, rows: list[dict[str, Any]]) -> Column:
    cells = [cell for row in rows if as_text(cell := lookup(row, name))]
    texts = [as_text(cell)[:2_000] for cell in cells] or [""]
    joined = "".join(texts[:200])
    # Chinese, Japanese and Thai put no spaces between words.
    length = fmean(len(text.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) / 2 for text in texts)
    is_verbal = sum(map(str.isalpha, joined)) > sum(map(str.isdigit, joined))
    return Column(name, name_words(name), cells, len(set(map(label_key, cells))), length, is_verbal)


def name_words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def find_choice_columns(columns: list[Column], rows: list[dict[str, Any]]) -> list[str]:
    """One column that lists options, or a family such as option_a, option_b. Empty if there is neither."""
    for column in columns:
        if column.is_named(_OPTION_NAMES) and any(len(read_options(row, [column.name])) > 1 for row in rows[:20]):
            return [column.name]
    families: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for column in columns:
        if match := re.fullmatch(r"(.*?)[\s_-]*(\d+|[a-z])", column.name.lower()):
            stem, suffix = match.groups()
            families[stem][int(suffix) if suffix.isdigit() else ord(suffix) - ord("a")] = column.name
    for stem, family in families.items():
        is_sequence = min(family) <= 1 and max(family) - min(family) == len(family) - 1
        is_named = stem in _OPTION_STEMS and len(family) >= 2
        is_lettered = not stem and len(family) >= 3
        if is_sequence and (is_named or is_lettered):
            return [family[position] for position in sorted(family)]
    return []


def rank_label_columns(columns: list[Column]) -> list[Column]:
    """The columns that could hold the answers, likeliest first. Tables tend to end with theirs."""

    def rank(column: Column) -> int:
        if column.is_named(LABEL_NAMES):
            return 5
        if column.is_named(ANSWER_NAMES) or column.words == ("answer", "key"):
            # Beside a category, `agent_reply` or a ticket's `summary` is more likely a by-product.
            is_sure = len(column.words) == 1 and column.words != ("summary",)
            return 4 if is_sure or column.is_categorical else 1
        if not column.is_categorical or column.is_named(_BOOKKEEPING_NAMES | INPUT_NAMES):
            return 0
        if column.is_named(CATEGORY_NAMES):
            return 3
        return 2 if column.is_named(_WEAK_LABEL_NAMES) else 1

    filled = [column for column in columns if column.cells]
    ranked = sorted(filter(rank, reversed(filled)), key=lambda column: (-rank(column), not column.is_categorical))
    verbal = [column for column in filled if column.is_verbal and not column.is_named(_BOOKKEEPING_NAMES)]
    amounts = [column for column in filled[-1:] if column.is_quantity and not column.is_named(_BOOKKEEPING_NAMES)]
    if ranked:
        return ranked
    return verbal[1:] if len(verbal) == 2 else amounts


def find_input_columns(columns: list[Column], rows: list[dict[str, Any]]) -> list[Column]:
    """The columns for the prompt: any context first, and a question last."""
    flat = [inner for column in columns for inner in _flattened(column, rows) if inner.cells]
    usable = [column for column in flat if not column.is_named(_GIVEAWAY_NAMES | _BOOKKEEPING_NAMES | LABEL_NAMES)]
    usable = [column for column in usable if LABEL_NAMES.isdisjoint(column.words[:1])] or usable  # label_text
    named = [
        column for column in usable if column.is_named(INPUT_NAMES) and (column.is_verbal or len(column.words) == 1)
    ]
    chosen = [column for column in usable if (column.is_prose and not column.is_stamp) or column in named]
    if not chosen and usable:
        chosen = [
            max(usable, key=lambda column: (column.is_verbal, not column.is_stamp, column.length, column.distinct))
        ]
    return sorted(chosen, key=lambda column: (not column.is_named(CONTEXT_NAMES), column.words == ("question",)))


def restates_the_row(column: Column, others: list[Column], label: Column, rows: list[dict[str, Any]]) -> bool:
    """Whether it holds both another input and the answer, as the column `text` of many Alpaca files does."""

    def holds(part: Column) -> bool:
        pairs = [(as_text(lookup(row, part.name)), as_text(lookup(row, column.name))) for row in rows[:100]]
        return sum(bool(inner) and inner in outer for inner, outer in pairs) > 0.9 * len(pairs)

    return holds(label) and any(holds(other) for other in others if other.name != column.name)


def _flattened(column: Column, rows: list[dict[str, Any]]) -> list[Column]:
    """A column of objects stands for its wordiest part."""
    first = as_nested(column.cells[0]) if column.cells else None
    if not isinstance(first, Mapping):
        return [column]
    return sorted((describe(f"{column.name}.{key}", rows) for key in first), key=lambda part: part.length)[-1:]
