"""Data that would be misread as another kind, and is refused by name."""

from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import columns as guess
from hf_quzo.tasks.cells import as_nested, as_text, column_key, label_key, lookup
from hf_quzo.tasks.columns import Column
from hf_quzo.tasks.files import Table

_MEDIA_NAMES = ("image", "images", "audio", "video")
_TAG_NAMES = frozenset({"tags", "labels", "ner", "pos", "upos"})


def refuse_flat_trees(table: Table) -> None:
    if {"parentid", "role", "text"} <= set(map(column_key, table.columns)):
        raise QuZOError(
            f"{table.name} has one message a row, linked by parent_id. Give whole conversations, or the trees with "
            "their replies nested."
        )


def check_unread_columns(table: Table, read: list[Column], rows: list[dict[str, Any]], *, are_guessed: bool) -> None:
    """Of a table whose answers are to be written: without its image, a question would get an answer at random."""
    names = [column.name for column in read]
    for name in table.columns:
        if name in names or not any(lookup(row, name) for row in rows):
            continue
        if are_guessed and column_key(name) in _MEDIA_NAMES:
            raise QuZOError(
                f"{table.name} has a column {name!r}, and only text can be learnt. If the answers do not depend on "
                "it, remove it."
            )
        if not guess.REASONING_NAMES.isdisjoint(guess.name_words(name)):
            table.notes.append(f"{name!r} is not learnt; as a reply's reasoning_content in a chat, it would be")


def refuse_sequences(label: Column, inputs: list[Column], rows: list[dict[str, Any]], kind: str) -> None:
    """A list of labels is read as a set, and a list of answers as alternatives. Neither keeps an order."""
    if label.is_conversation:
        return
    splits_text = kind != "generation" and label.is_named(_TAG_NAMES)
    sequences = [_items(lookup(row, label.name), splits_text) for row in rows]
    filled = [items for items in sequences if len(items) > 1]
    if len(filled) <= len(rows) / 2:
        return
    lengths = set(map(len, filled))
    is_multi_hot = len(lengths) == 1 and all({"0", "1"}.issuperset(items) for items in filled)
    repeats = sum(len(set(items)) < len(items) for items in filled) > len(filled) / 4 and not is_multi_hot

    def is_aligned(column: Column) -> bool:
        tokens = [_items(lookup(row, column.name), splits_text=repeats) for row in rows]
        same = sum(len(words) == len(tags) for words, tags in zip(tokens, sequences, strict=True))
        return same > 0.9 * len(rows)

    remedy = "Write each row's answer as one text, and give --task generation."
    if any(map(is_aligned, inputs)) and (repeats or len(lengths) > 1):
        raise QuZOError(f"The column {label.name!r} has a tag for each token. Token tagging is not supported. {remedy}")
    are_lists = any(isinstance(as_nested(cell), list) for cell in label.cells)
    if repeats and are_lists and kind == "multi_label" and not label.is_named(guess.ANSWER_NAMES):
        raise QuZOError(
            f"The lists in {label.name!r} repeat their items, as in token tagging, and as sets of labels they would "
            f"lose their order. {remedy}"
        )


def _items(cell: Any, splits_text: bool) -> list[str]:
    nested = as_nested(cell)
    if isinstance(nested, list):
        return list(map(label_key, nested))
    return as_text(cell).split() if splits_text else []
