"""Scores with 95% intervals, from predictions alone."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.task import Example, Task

LOWER_IS_BETTER = ("loss", "mean_absolute_error")
_LEVEL = 0.95
_SHORT_ANSWER_WORDS = 10


@dataclass(frozen=True)
class Prediction:
    answer: Any  # a candidate's index, or generated text
    confidence: float | None = None  # the candidate's probability
    token_losses: Sequence[float] = ()  # of the right answer, for generation


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # by name, as results.json has them
    main: str  # the metric by which two models are compared
    by_row: list[float]  # its value for each row


def score(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    if isinstance(task, Generation):
        return _score_texts(examples, predictions)
    golds, answers = [example.gold for example in examples], [prediction.answer for prediction in predictions]
    right = [float(gold == answer) for gold, answer in zip(golds, answers, strict=True)]
    metrics = {"accuracy": fmean(right), "accuracy_interval": _wilson_interval(right)}
    if isinstance(task, Classification):
        metrics |= _score_classes([str(label) for label in task.labels], golds, answers)
    metrics["majority_baseline"] = max(Counter(golds).values()) / len(golds)
    return Scores({**metrics, "rows": len(golds)}, "accuracy", right)


def compare(before: Scores, after: Scores) -> dict[str, Any]:
    """The change in the main metric over the same rows, and whether it is more than chance."""
    changes = [new - old for old, new in zip(before.by_row, after.by_row, strict=True)]
    change = after.metrics[after.main] - before.metrics[after.main]
    low, high = _interval(change, changes)
    rose, fell = ("worse", "better") if after.main in LOWER_IS_BETTER else ("better", "worse")
    verdict = "unclear" if len(changes) < 2 or low <= 0 <= high else rose if low > 0 else fell
    return {"metric": after.main, "change": change, "interval": [low, high], "verdict": verdict}


def is_worse(comparison: dict[str, Any]) -> bool:
    """By any amount, chance or not."""
    return comparison["change"] > 0 if comparison["metric"] in LOWER_IS_BETTER else comparison["change"] < 0


def _score_classes(labels: list[str], golds: list[Any], answers: list[int]) -> dict[str, Any]:
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support  # slow to import

    classes = list(range(len(labels)))
    figures = precision_recall_fscore_support(golds, answers, labels=classes, zero_division=0)
    per_class = {
        label: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "rows": int(rows)}
        for label, precision, recall, f1, rows in zip(labels, *figures, strict=True)
    }
    return {
        "macro_f1": fmean(per_class[labels[index]]["f1"] for index in {*golds, *answers}),
        "per_class": per_class,
        "confusion": confusion_matrix(golds, answers, labels=classes).tolist(),
    }


def _score_texts(examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    exact, overlap = [], []
    for example, prediction in zip(examples, predictions, strict=True):
        split = _squad_words if example.is_span else _words
        words, references = split(prediction.answer), list(map(split, example.references))
        is_same = prediction.answer.strip() in map(str.strip, example.references)
        exact.append(float(words in references if example.is_span else is_same))
        overlap.append(max(_word_f1(words, reference) for reference in references))
    tokens = fmean(len(prediction.token_losses) for prediction in predictions)
    losses = [sum(prediction.token_losses) / tokens for prediction in predictions]  # their mean is per token
    loss = fmean(losses)
    residuals = [row - loss * len(p.token_losses) / tokens for row, p in zip(losses, predictions, strict=True)]
    metrics = {
        "exact_match": fmean(exact),
        "exact_match_interval": _wilson_interval(exact),
        "f1": fmean(overlap),
        "f1_interval": [min(max(bound, 0.0), 1.0) for bound in _interval(fmean(overlap), overlap)],
        "loss": loss,
        "loss_interval": _interval(loss, residuals),
        "rows": len(exact),
    }
    # A long answer can be right in words that the reference never uses.
    is_short = fmean(len(example.answer.split()) for example in examples) <= _SHORT_ANSWER_WORDS
    return Scores(metrics, "f1", overlap) if is_short else Scores(metrics, "loss", losses)


def _squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: no case, punctuation or articles, unless they are all there is."""
    plain = "".join(c for c in text.lower() if not unicodedata.category(c).startswith("P"))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split() or plain.split() or text.split()


def _words(text: str) -> list[str]:
    """Words without case or articles, numbers with their sign and point, and brackets."""
    found = re.findall(r"-?\d+(?:[.,]\d+)*|\w+|[][{}]", text.lower())
    return [word for word in found if word not in ("a", "an", "the")] or found or text.split()


def _word_f1(words: list[str], reference: list[str]) -> float:
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference))


def _wilson_interval(outcomes: list[float]) -> list[float]:
    from scipy import stats  # slow to import

    return list(map(float, stats.binomtest(int(sum(outcomes)), len(outcomes)).proportion_ci(_LEVEL, "wilson")))


def _interval(mean: float, values: list[float]) -> list[float]:
    from scipy import stats

    error = stats.sem(values) if len(values) > 1 else 0.0
    return list(map(float, stats.norm.interval(_LEVEL, mean, error))) if error else [mean, mean]
