"""Feedback: single replies that are marked good or bad, with no pairs."""

import re
from dataclasses import dataclass
from typing import Any

from hf_quzo.tasks.cells import Row, as_text, label_key, lookup
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.task import Example, UnusableRow


def _spellings(text: str) -> frozenset[str]:
    return frozenset(text.split())


_GOOD = _spellings(
    "1 +1 + true t yes y good up thumbsup thumbup upvote upvoted like liked positive pos helpful useful desirable "
    "accept accepted approve approved chosen pass passed correct 👍 ✅ ✓ ✔"
)
_BAD = _spellings(
    "0 -1 - false f no n bad down thumbsdown thumbdown downvote downvoted dislike disliked negative neg unhelpful "
    "nothelpful notuseful undesirable reject rejected fail failed incorrect wrong 👎 ❌ ✗ ✘"
)
_NO_MARK = _spellings("none null nan n/a na neutral unrated skip skipped") | {""}
_DECORATION = re.compile("[\\s_:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")  # as in :thumbs_up:, and skin tones


def mark_key(cell: Any) -> str:
    return _DECORATION.sub("", label_key(cell).replace("\u2212", "-"))


def is_unmarked(cell: Any) -> bool:
    return mark_key(cell) in _NO_MARK


def read_mark(cell: Any, neutral: tuple[str, ...] = ()) -> bool | None:
    """Whether a cell says good or bad. None if it says neither, or is one of the `neutral` marks."""
    key = mark_key(cell)
    if key in neutral or key not in _GOOD | _BAD:
        return None
    return key in _GOOD


@dataclass(frozen=True)
class MarkedExample(Example):
    is_good: bool = True


@dataclass(frozen=True, kw_only=True)
class Feedback(Generation):
    """`label_column` holds the replies. In a conversation, the mark is on the last one."""

    kind = "feedback"

    mark_column: str
    neutral_marks: tuple[str, ...] = ()  # 0 beside -1, for one

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        if not labelled:
            return super().example(row, labelled=False)
        cell = lookup(row, self.mark_column)
        is_good = read_mark(cell, self.neutral_marks)
        if is_good is None:
            raise UnusableRow(f"no mark of good or bad in {self.mark_column}", as_text(cell)[:40])
        return MarkedExample(**vars(super().example(row)), is_good=is_good)

    def _is_marked_bad(self, row: Row) -> bool:
        """A bad reply is learnt from too."""
        return False


def is_good(example: Example) -> bool:
    return not isinstance(example, MarkedExample) or example.is_good
