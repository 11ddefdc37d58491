"""How near a generated text is to a right one."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import regex

from hf_quzo.tasks.cells import is_too_deep
from hf_quzo.tasks.task import Example

# These scripts put no spaces between words, so each sign, with its marks, counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_SIGN = rf"[{_UNSPACED}&&\w]\p{{M}}*"
_NUMBER = r"-?\d+(?:[.,]\d+)*"
_SYMBOL = r"[\p{S}\[\]{}#]"
_WORD = regex.compile(rf"{_NUMBER}|{_SIGN}|[\w--{_UNSPACED}]+|{_SYMBOL}", regex.VERSION1)
_ARTICLES = ("a", "an", "the")


def is_exact(answer: str, example: Example) -> bool:
    """Character for character, but for the spaces around it. Only SQuAD's answers are matched as SQuAD matches them."""
    if example.is_span:
        return _squad_words(answer) in map(_squad_words, example.references)
    return _composed(answer.strip()) in (_composed(reference.strip()) for reference in example.references)


def word_f1(answer: str, example: Example) -> float:
    split = _squad_words if example.is_span else _content_words
    return max(f1_of(split(answer), split(reference)) for reference in example.references)


def words(text: str) -> list[str]:
    """Words of any script without their case, numbers with their sign and point, symbols and brackets."""
    return _WORD.findall(_composed(text).casefold()) or text.split()


def json_fields(text: str) -> list[tuple[str, str]] | None:
    """The path and the value of each leaf of a JSON object or list. None for any other text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return list(_leaves(value, "")) if isinstance(value, dict | list) and not is_too_deep(value) else None


def overlap_scores(answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
    """ROUGE-L, on words of any script, and chrF over all rows. Both are from 0 to 1."""
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from sacrebleu import CHRF

    rouge = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    rows = [
        rouge.score_multi(e.references, answer)["rougeL"].fmeasure for answer, e in zip(answers, examples, strict=True)
    ]
    streams = list(zip_longest(*(example.references for example in examples)))
    return {"rouge_l": sum(rows) / len(rows), "chrf": CHRF().corpus_score(answers, streams).score / 100}


def f1_of(found: Sequence[Any], wanted: Sequence[Any]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted)) if found or wanted else 1.0


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list) or not value:
        yield path, json.dumps(value)
        return
    for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
        yield from _leaves(item, f"{path}/{key}")


def _squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: no case, punctuation or articles, unless they are all there is."""
    plain = regex.sub(r"\p{P}", "", _composed(text).lower())
    found = regex.sub(_SIGN, r" \g<0> ", plain, flags=regex.VERSION1).split()
    return _without_articles(found) or text.split()


def _content_words(text: str) -> list[str]:
    return _without_articles(words(text))


def _without_articles(found: list[str]) -> list[str]:
    return [word for word in found if word not in _ARTICLES] or found


def _composed(text: str) -> str:
    """A letter with an accent is the same text whether it is stored as one code point or as two."""
    return unicodedata.normalize("NFC", text)
