"""How near a generated text is to a right one."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from hf_quzo.tasks.cells import is_too_deep
from hf_quzo.tasks.task import Example


def is_exact(answer: str, example: Example) -> bool:
    """Character for character, but for the spaces around it. Only SQuAD's answers are matched as SQuAD matches them."""
    if example.is_span:
        return _squad_words(answer) in map(_squad_words, example.references)
    return answer.strip() in map(str.strip, example.references)


def word_f1(answer: str, example: Example) -> float:
    split = _squad_words if example.is_span else _words
    return max(f1_of(split(answer), split(reference)) for reference in example.references)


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

    rouge = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: re.findall(r"\w+", text.lower())))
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
    plain = "".join(c for c in text.lower() if not unicodedata.category(c).startswith("P"))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split() or plain.split() or text.split()


def _words(text: str) -> list[str]:
    """Words without case or articles, numbers with their sign and point, and brackets."""
    found = re.findall(r"-?\d+(?:[.,]\d+)*|\w+|[][{}]", text.lower())
    return [word for word in found if word not in ("a", "an", "the")] or found or text.split()
