"""Guesses what each column is for, from its name and from a sample of its cells."""

import random
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hf_quzo.tasks.cells import as_nested, as_text, label_key, lookup
from hf_quzo.tasks.files import Table
from hf_quzo.tasks.generation import read_turns
from hf_quzo.tasks.multiple_choice import read_options

_SAMPLE_ROWS = 2_000


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LABEL_NAMES = _words("label labels class gold")
CATEGORY_NAMES = _words("category sentiment intent emotion polarity stance verdict decision topic tag y")
ANSWER_NAMES = _words("answer answers completion output response target reply summary translation highlights correct")
INSTRUCTION_NAMES = _words("instruction question query")
CONTEXT_NAMES = _words("system context contexts passage article document paragraph story premise")
_WEAK_LABEL_NAMES = _words("type team department queue genre rating stars outcome result spam")
_INPUT_NAMES = INSTRUCTION_NAMES | CONTEXT_NAMES | _words("text sentence prompt input hypothesis")
_GIVEAWAY_NAMES = _words("answer explanation exp rationale solution prediction")
_BOOKKEEPING_NAMES = _words("id idx index uuid date time timestamp year url split fold confidence prediction")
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
    def is_conversation(self) -> bool:
        return any(read_turns(cell) for cell in self.cells[:5])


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
        if is_sequence and (len(family) >= 2 if stem in _OPTION_STEMS else len(family) >= 3 and not stem):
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
        if not column.is_categorical or column.is_named(_BOOKKEEPING_NAMES | _INPUT_NAMES):
            return 0
        return 3 if column.is_named(CATEGORY_NAMES) else 2 if column.is_named(_WEAK_LABEL_NAMES) else 1

    filled = [column for column in columns if column.cells]
    ranked = sorted(filter(rank, reversed(filled)), key=lambda column: (-rank(column), not column.is_categorical))
    verbal = [column for column in filled if column.is_verbal and not column.is_named(_BOOKKEEPING_NAMES)]
    return ranked or (verbal[1:] if len(verbal) == 2 else [])


def find_input_columns(columns: list[Column], rows: list[dict[str, Any]]) -> list[Column]:
    """The columns for the prompt: any context first, and a question last."""
    flat = [inner for column in columns for inner in _flattened(column, rows) if inner.cells]
    usable = [column for column in flat if not column.is_named(_GIVEAWAY_NAMES | _BOOKKEEPING_NAMES | LABEL_NAMES)]
    named = [
        column for column in usable if column.is_named(_INPUT_NAMES) and (column.is_verbal or len(column.words) == 1)
    ]
    chosen = [column for column in usable if column.is_prose or column in named]
    if not chosen and usable:
        chosen = [max(usable, key=lambda column: (column.is_verbal, column.length, column.distinct))]
    return sorted(chosen, key=lambda column: (not column.is_named(CONTEXT_NAMES), column.words == ("question",)))


def _flattened(column: Column, rows: list[dict[str, Any]]) -> list[Column]:
    """A column of objects stands for its wordiest part."""
    first = as_nested(column.cells[0]) if column.cells else None
    if not isinstance(first, Mapping):
        return [column]
    return sorted((describe(f"{column.name}.{key}", rows) for key in first), key=lambda part: part.length)[-1:]
