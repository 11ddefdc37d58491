"""Scores with 95% intervals, from predictions alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import eq
from statistics import correlation, fmean, median
from typing import Any

import numpy as np

from hf_quzo.tasks import intervals
from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.feedback import Feedback, is_good
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.multiple_choice import MultipleChoice
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.regression import Regression
from hf_quzo.tasks.rewarded import Rewarded
from hf_quzo.tasks.task import Example, Task
from hf_quzo.tasks.text_match import f1_of, is_exact, json_fields, overlap_scores, word_f1, words

LOWER_IS_BETTER = ("loss", "mean_absolute_error")
DPO_BETA = 0.1
_SHORT_ANSWER_WORDS = 10
_UNEVEN = 2  # times the rarest class's rows, from which accuracy would all but ignore that class


@dataclass(frozen=True)
class Prediction:
    """What a model made of one row.

    Args:
        answer: A candidate's index, or generated text.
        confidence: The candidate's probability.
        token_losses: For generation, the loss at each token of the right answer.
        reward: What the task's rewards give the answer.
    """

    answer: Any
    confidence: float | None = None
    token_losses: Sequence[float] = ()
    reward: float = 0.0


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]  # by name, as results.json has them
    main: str  # the metric by which two models are compared
    by_row: list[Any]  # its value for each row; for macro F1, the row's class and the answer
    answers: Sequence[str] = ()  # those that were generated
    loss_by_row: Sequence[float] = ()  # where the main metric is of those answers


def score(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    golds: list[Any] = [example.gold for example in examples]
    targets = [example.target for example in examples]
    answers = [prediction.answer for prediction in predictions]
    match task:
        case Corpus():
            return score_loss(predictions)
        case Preference():
            return _score_pairs(predictions)
        case Feedback():
            return _score_marks(list(map(is_good, examples)), predictions)
        case Rewarded():
            return _score_rewards(predictions)
        case Generation():
            return _score_texts(examples, predictions)
        case Regression():
            return _score_numbers(targets, answers)
        case MultiLabel():
            return _score_label_sets(list(map(str, task.labels)), targets, answers)
        case Classification():
            return score_classes(list(map(str, task.labels)), golds, answers)
        case MultipleChoice():
            return _score_choices(golds, answers)
    raise NotImplementedError(f"The kind of task {task.kind!r} has no metrics.")


def compare(before: Scores, after: Scores) -> dict[str, Any]:
    """The change in the main metric over the same rows, and whether it is more than chance.

    A few written answers cannot show a gain. If they got no worse, the loss at each of their tokens may.
    """
    by_main = _compare_by(after.main, before.metrics, after.metrics, before.by_row, after.by_row)
    if by_main["verdict"] == "unclear" and by_main["change"] >= 0 and before.loss_by_row:
        by_loss = _compare_by("loss", before.metrics, after.metrics, before.loss_by_row, after.loss_by_row)
        if by_loss["verdict"] == "better":
            return by_loss
    return by_main


def _compare_by(
    name: str, before: dict[str, Any], after: dict[str, Any], old_rows: Sequence[Any], new_rows: Sequence[Any]
) -> dict[str, Any]:
    change = after[name] - before[name]
    interval = _change_interval(name, change, old_rows, new_rows)
    if interval is None or interval[0] <= 0 <= interval[1]:
        verdict = "unclear"
    elif name in LOWER_IS_BETTER:
        verdict = "better" if interval[1] < 0 else "worse"
    else:
        verdict = "better" if interval[0] > 0 else "worse"
    return {"metric": name, "change": change, "interval": interval, "verdict": verdict}


def gain(before: Scores, after: Scores) -> float:
    """By how much the main metric got better, chance or not."""
    change = after.metrics[after.main] - before.metrics[after.main]
    return -change if after.main in LOWER_IS_BETTER else change


def _change_interval(name: str, change: float, before: Sequence[Any], after: Sequence[Any]) -> list[float] | None:
    if name == "macro_f1":
        golds, old = zip(*before, strict=True)
        return intervals.macro_f1_change_interval(change, golds, old, [answer for _, answer in after])
    if name in (*LOWER_IS_BETTER, "reward"):  # these have no upper bound
        return intervals.mean_interval([new - old for old, new in zip(before, after, strict=True)])
    return intervals.change_interval(before, after)


def _score_choices(golds: list[int], answers: list[int]) -> Scores:
    right = [float(gold == answer) for gold, answer in zip(golds, answers, strict=True)]
    metrics = _share("accuracy", right)
    metrics["majority_baseline"] = max(Counter(golds).values()) / len(golds)
    metrics["rows"] = len(golds)
    return Scores(metrics, "accuracy", right)


def score_classes(labels: list[str], golds: list[int], answers: list[int]) -> Scores:
    """Models are compared by accuracy where the classes are of like size, and otherwise by macro F1."""
    from sklearn.metrics import confusion_matrix  # slow to import

    by_accuracy = _score_choices(golds, answers)
    per_class = _per_class(labels, golds, answers)
    macro_f1 = fmean(per_class[labels[index]]["f1"] for index in {*golds, *answers})
    metrics = by_accuracy.metrics | {
        "macro_f1": macro_f1,
        "macro_f1_interval": intervals.macro_f1_interval(macro_f1, golds, answers),
        "per_class": per_class,
        "confusion": confusion_matrix(golds, answers, labels=list(range(len(labels)))).tolist(),
    }
    sizes = Counter(golds).values()
    if max(sizes) < _UNEVEN * min(sizes):
        return replace(by_accuracy, metrics=metrics)
    return Scores(metrics, "macro_f1", [[int(gold), int(answer)] for gold, answer in zip(golds, answers, strict=True)])


def _score_texts(examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    answers = [prediction.answer for prediction in predictions]
    exact = [float(is_exact(*pair)) for pair in zip(answers, examples, strict=True)]
    overlap = [word_f1(*pair) for pair in zip(answers, examples, strict=True)]
    metrics = _share("exact_match", exact) | _bounded_mean("f1", overlap)
    wanted = [json_fields(example.answer) for example in examples]
    is_json = wanted.count(None) <= len(wanted) / 10
    is_short = fmean(len(words(example.answer)) for example in examples) <= _SHORT_ANSWER_WORDS
    if is_json:
        metrics |= _score_fields(wanted, list(map(json_fields, answers)))
    elif not is_short:
        metrics |= overlap_scores(answers, examples)
    by_loss = score_loss(predictions)
    metrics |= by_loss.metrics
    if is_short and not is_json:
        return Scores(metrics, "f1", overlap, answers, by_loss.by_row)
    return Scores(metrics, "loss", by_loss.by_row, answers)  # a long answer can be right in other words


def _score_fields(wanted: list[Any], found: list[Any]) -> dict[str, Any]:
    fields = [0.0 if own is None else f1_of(own, right or []) for own, right in zip(found, wanted, strict=True)]
    return _share("valid_json", [float(own is not None) for own in found]) | _bounded_mean("field_f1", fields)


def score_loss(predictions: Sequence[Prediction]) -> Scores:
    lengths = np.array([len(prediction.token_losses) for prediction in predictions])
    losses = np.array([sum(prediction.token_losses) for prediction in predictions]) / lengths.mean()
    loss = float(losses.mean())  # per token
    # The loss is a ratio of two sums, so a long row adds to its spread only by what it has above its tokens' share.
    linearised = loss + losses - loss * lengths / lengths.mean()
    metrics = {"loss": loss, "loss_interval": _unsigned_interval(linearised.tolist()), "rows": len(losses)}
    return Scores(metrics, "loss", losses.tolist())


def _score_pairs(predictions: Sequence[Prediction]) -> Scores:
    """With no reference model, so that any model can be scored: the loss is −log σ(β·margin)."""
    margins = [chosen - rejected for chosen, rejected in (prediction.answer for prediction in predictions)]
    right = [float(margin > 0) for margin in margins]
    losses = np.logaddexp(0, -DPO_BETA * np.array(margins)).tolist()
    metrics = _share("accuracy", right) | _mean("loss", losses)
    return Scores(metrics | {"rows": len(right)}, "loss", losses)


def _score_marks(marks: list[bool], predictions: Sequence[Prediction]) -> Scores:
    """With no reference model: the loss is a cross-entropy that takes a reply's mean token probability for p(good)."""
    from sklearn.metrics import roc_auc_score  # slow to import

    surprises = np.array([fmean(prediction.token_losses) for prediction in predictions]).clip(min=1e-6)
    losses = np.where(marks, surprises, -np.log(-np.expm1(-surprises))).tolist()
    metrics = _mean("loss", losses) | {"rows": len(losses)}
    if len(set(marks)) > 1:
        metrics["good_above_bad"] = float(roc_auc_score(marks, -surprises))
    return Scores(metrics, "loss", losses)


def _score_rewards(predictions: Sequence[Prediction]) -> Scores:
    rewards = [prediction.reward for prediction in predictions]
    metrics = {"reward": fmean(rewards), "reward_interval": intervals.mean_interval(rewards), "rows": len(rewards)}
    return Scores(metrics, "reward", rewards, [prediction.answer for prediction in predictions])


def _score_numbers(targets: list[float], answers: list[float]) -> Scores:
    errors = [abs(target - answer) for target, answer in zip(targets, answers, strict=True)]
    middle = median(targets)
    varies = len(set(targets)) > 1 and len(set(answers)) > 1
    metrics = _mean("mean_absolute_error", errors) | {
        "root_mean_square_error": fmean(error**2 for error in errors) ** 0.5,
        "correlation": correlation(targets, answers) if varies else 0.0,
        "median_baseline": fmean(abs(target - middle) for target in targets),
    }
    return Scores(metrics | {"rows": len(errors)}, "mean_absolute_error", errors)


def _score_label_sets(labels: list[str], targets: list[Any], answers: list[Any]) -> Scores:
    from sklearn.metrics import f1_score  # slow to import

    def as_indicators(rows: list[Any]) -> list[list[int]]:
        return [[int(index in row) for index in range(len(labels))] for row in rows]

    wanted = as_indicators(targets)
    found = as_indicators(answers)
    overlap = list(map(f1_of, answers, targets))
    commonest = Counter(targets).most_common(1)[0][0]
    metrics = _bounded_mean("f1", overlap) | _share("exact_match", list(map(eq, answers, targets)))
    metrics |= {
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


def _share(name: str, outcomes: list[float]) -> dict[str, Any]:
    return {name: fmean(outcomes), f"{name}_interval": intervals.share_interval(outcomes)}


def _bounded_mean(name: str, values: list[float]) -> dict[str, Any]:
    return {name: fmean(values), f"{name}_interval": intervals.bounded_mean_interval(values)}


def _mean(name: str, values: list[float]) -> dict[str, Any]:
    return {name: fmean(values), f"{name}_interval": _unsigned_interval(values)}


def _unsigned_interval(values: list[float]) -> list[float] | None:
    """For a loss or an error, which cannot be below 0."""
    bounds = intervals.mean_interval(values)
    return bounds and [max(bounds[0], 0.0), bounds[1]]
