"""Scores with 95% intervals, from predictions alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import eq
from statistics import correlation, fmean, median
from typing import Any

import numpy as np

from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.regression import Regression
from hf_quzo.tasks.task import Example, Task
from hf_quzo.tasks.text_match import f1_of, is_exact, json_fields, overlap_scores, word_f1

LOWER_IS_BETTER = ("loss", "mean_absolute_error")
DPO_BETA = 0.1
_ANSWERS_KEPT = 3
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
    answers: Sequence[str] = ()  # the first few that were generated


def score(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    golds, answers = [example.gold for example in examples], [prediction.answer for prediction in predictions]
    match task:
        case Corpus():
            return score_loss(predictions)
        case Preference():
            return _score_pairs(predictions)
        case Generation():
            return _score_texts(examples, predictions)
        case Regression():
            return _score_numbers([example.target for example in examples], answers)
        case MultiLabel():
            return _score_label_sets(list(map(str, task.labels)), [example.target for example in examples], answers)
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
    from sklearn.metrics import confusion_matrix  # slow to import

    classes, per_class = list(range(len(labels))), _per_class(labels, golds, answers)
    return {
        "macro_f1": fmean(per_class[labels[index]]["f1"] for index in {*golds, *answers}),
        "per_class": per_class,
        "confusion": confusion_matrix(golds, answers, labels=classes).tolist(),
    }


def _score_texts(examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    answers, by_loss = [prediction.answer for prediction in predictions], score_loss(predictions)
    exact = [float(is_exact(*pair)) for pair in zip(answers, examples, strict=True)]
    overlap = [word_f1(*pair) for pair in zip(answers, examples, strict=True)]
    metrics = {"exact_match": fmean(exact), "exact_match_interval": _wilson_interval(exact), **_share("f1", overlap)}
    wanted, found = [json_fields(example.answer) for example in examples], list(map(json_fields, answers))
    # A long answer can be right in words that the reference never uses.
    is_short = fmean(len(example.answer.split()) for example in examples) <= _SHORT_ANSWER_WORDS
    if is_json := wanted.count(None) <= len(wanted) / 10:
        fields = [0.0 if own is None else f1_of(own, right or []) for own, right in zip(found, wanted, strict=True)]
        metrics |= {"valid_json": 1 - found.count(None) / len(found), **_share("field_f1", fields)}
    elif not is_short:
        metrics |= overlap_scores(answers, examples)
    main = Scores({}, "f1", overlap) if is_short and not is_json else by_loss
    return Scores(metrics | by_loss.metrics, main.main, main.by_row, answers[:_ANSWERS_KEPT])


def score_loss(predictions: Sequence[Prediction]) -> Scores:
    tokens = fmean(len(prediction.token_losses) for prediction in predictions)
    losses = [sum(prediction.token_losses) / tokens for prediction in predictions]  # their mean is per token
    loss = fmean(losses)
    residuals = [row - loss * len(p.token_losses) / tokens for row, p in zip(losses, predictions, strict=True)]
    return Scores({"loss": loss, "loss_interval": _interval(loss, residuals), "rows": len(losses)}, "loss", losses)


def _score_pairs(predictions: Sequence[Prediction]) -> Scores:
    """With no reference model, so that any model can be scored: the loss is −log σ(β·margin)."""
    margins = [chosen - rejected for chosen, rejected in (prediction.answer for prediction in predictions)]
    right, losses = [float(margin > 0) for margin in margins], np.logaddexp(0, -DPO_BETA * np.array(margins)).tolist()
    metrics = {"accuracy": fmean(right), "accuracy_interval": _wilson_interval(right), **_mean("loss", losses)}
    return Scores(metrics | {"rows": len(right)}, "loss", losses)


def _score_numbers(targets: list[float], answers: list[float]) -> Scores:
    errors, middle = [abs(target - answer) for target, answer in zip(targets, answers, strict=True)], median(targets)
    varies = len(set(targets)) > 1 and len(set(answers)) > 1
    metrics = _mean("mean_absolute_error", errors) | {
        "root_mean_square_error": fmean(error**2 for error in errors) ** 0.5,
        "correlation": correlation(targets, answers) if varies else 0.0,
        "median_baseline": fmean(abs(target - middle) for target in targets),
    }
    return Scores(metrics | {"rows": len(errors)}, "mean_absolute_error", errors)


def _score_label_sets(labels: list[str], targets: list[Any], answers: list[Any]) -> Scores:
    from sklearn.metrics import f1_score  # slow to import

    wanted, found = (
        [[int(index in row) for index in range(len(labels))] for row in rows] for rows in (targets, answers)
    )
    overlap, commonest = list(map(f1_of, answers, targets)), Counter(targets).most_common(1)[0][0]
    metrics = _share("f1", overlap) | {
        "exact_match": fmean(map(eq, answers, targets)),
        **{f"{mean}_f1": float(f1_score(wanted, found, average=mean, zero_division=0)) for mean in ("micro", "macro")},
        "per_class": _per_class(labels, wanted, found),
        "majority_baseline": fmean(f1_of(commonest, target) for target in targets),
    }
    return Scores(metrics | {"rows": len(overlap)}, "f1", overlap)


def _per_class(labels: list[str], golds: list[Any], answers: list[Any]) -> dict[str, dict[str, Any]]:
    from sklearn.metrics import precision_recall_fscore_support

    figures = precision_recall_fscore_support(golds, answers, labels=list(range(len(labels))), zero_division=0)
    return {
        label: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "rows": int(rows)}
        for label, precision, recall, f1, rows in zip(labels, *figures, strict=True)
    }


def _mean(name: str, values: list[float]) -> dict[str, Any]:
    return {name: fmean(values), f"{name}_interval": _interval(fmean(values), values)}


def _share(name: str, values: list[float]) -> dict[str, Any]:
    return {name: fmean(values), f"{name}_interval": np.clip(_interval(fmean(values), values), 0, 1).tolist()}


def _wilson_interval(outcomes: list[float]) -> list[float]:
    from scipy import stats  # slow to import

    return list(map(float, stats.binomtest(int(sum(outcomes)), len(outcomes)).proportion_ci(_LEVEL, "wilson")))


def _interval(mean: float, values: list[float]) -> list[float]:
    from scipy import stats

    error = stats.sem(values) if len(values) > 1 else 0.0
    return list(map(float, stats.norm.interval(_LEVEL, mean, error))) if error else [mean, mean]
