"""Fits a prompt that is too long by cutting the middle out of its longest texts, where that leaves it true."""

import re
from bisect import bisect_left
from collections.abc import Callable

Texts = tuple[str, ...]

MAX_CHARACTERS_A_TOKEN = 16  # spares the tokenizer the bulk of an enormous cell

_GAP = " ... "
_QUESTION_MARKS = "?\uff1f\u061f"
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f])\s+|(?<=[\u3002\uff01\uff1f])|\n+")
_PARAGRAPH_END = re.compile(r"\n\s*\n")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese put no spaces between words
_HEAD_SHARES = (0.5, 1.0, 0.0)  # of what is kept beyond the two ends, the part that comes from the start


def shorten(texts: Texts, count_tokens: Callable[[Texts], int], room: int, answer: str | None) -> Texts | None:
    """The texts, with whole sentences cut from the middle of the longest until they fit. None if they cannot.

    Each keeps its first and last paragraph or sentence, since a question is usually one of those.

    Args:
        texts: The parts of a prompt that may be cut.
        count_tokens: The length of the prompt that is made of such parts.
        room: The most tokens that it may have.
        answer: For a prompt that asks something, its answer, or "" if that is unknown. Then no cut takes a question or
            what the answer rests on. None is for a text that is only to be labelled, which may be cut anywhere.
    """
    ends = list(map(_ends, texts))
    for head_share in _HEAD_SHARES:
        cut = _longest_that_fit(texts, ends, head_share, count_tokens, room)
        if cut is None:
            break
        if answer is None or not _loses_meaning(texts, cut, answer):
            return cut
    if answer is None:
        return _longest_that_fit(texts, [(0, 0)] * len(texts), 0.5, count_tokens, room)
    return None


def _longest_that_fit(
    texts: Texts, ends: list[tuple[int, int]], head_share: float, count_tokens: Callable[[Texts], int], room: int
) -> Texts | None:
    """Under one limit on the characters of each text, so that short ones stay whole."""

    def cut(limit: int) -> Texts:
        return tuple(_without_middle(text, limit, *kept, head_share) for text, kept in zip(texts, ends, strict=True))

    def is_too_long(limit: int) -> bool:
        parts = cut(limit)
        return sum(map(len, parts)) > room * MAX_CHARACTERS_A_TOKEN or count_tokens(parts) > room

    limits = range(2, min(max(map(len, texts), default=0), room * MAX_CHARACTERS_A_TOKEN) + 1)
    fitting = bisect_left(limits, True, key=is_too_long)
    return cut(limits[fitting - 1]) if fitting else None


def _loses_meaning(whole: Texts, cut: Texts, answer: str) -> bool:
    """Whether the cut took a question, or the only mention of a word that a question or the answer uses."""
    questions, statements = _questions_and_statements(whole)
    kept_questions, kept_statements = _questions_and_statements(cut)
    kept_text = "\n".join(kept_questions)
    if any(question not in kept_text for question in questions):
        return True
    needed = words_of(" ".join([answer, *questions])) & words_of(" ".join(statements))
    return not needed <= words_of(" ".join(kept_statements))


def words_of(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def sentences_of(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _questions_and_statements(texts: Texts) -> tuple[list[str], list[str]]:
    sentences = [sentence for text in texts for sentence in sentences_of(text)]
    questions = [sentence for sentence in sentences if sentence[-1] in _QUESTION_MARKS]
    statements = [sentence for sentence in sentences if sentence[-1] not in _QUESTION_MARKS]
    return questions, statements


def _ends(text: str) -> tuple[int, int]:
    """The lengths of the first and the last paragraph. Of one that is the bulk of the text, a sentence will do."""
    body = text.strip()
    paragraphs = _PARAGRAPH_END.split(body)
    sentences = sentences_of(body) or [""]
    first = paragraphs[0] if len(paragraphs[0]) <= len(body) / 3 else sentences[0]
    last = paragraphs[-1] if len(paragraphs[-1]) <= len(body) / 3 else sentences[-1]
    return text.find(first) + len(first), len(text) - text.rfind(last)


def _without_middle(text: str, limit: int, head: int, tail: int, head_share: float) -> str:
    """At most `limit` characters, but at least the first `head` and the last `tail`, which end and begin sentences."""
    spare = max(limit - head - tail, 0)
    start = head + int(spare * head_share)
    end = len(text) - tail - (spare - int(spare * head_share))
    if end - start <= len(_GAP):
        return text
    if head:  # half of a sentence may say the opposite
        start = max((found.start() for found in _SENTENCE_END.finditer(text, head, start + 1)), default=head)
        following = _SENTENCE_END.search(text, end - 1, len(text) - tail)
        end = following.end() if following else len(text) - tail
    return text[:start] + _GAP + text[end:]
