"""Scores with 95% intervals, and the lines that say what they mean.

Classes are scored by balanced accuracy, which no guess that ignores the text can raise, whatever word it favours.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hf_quzo.blackbox.user.losses import cross_entropy, row_weights
from hf_quzo.tasks.intervals import change_interval, share_interval

# What results.json's `scored_on` can be, and how the report words it.
PRIVATE_LABELS = "private_labels"
PUBLIC_LABELS = "public_labels"
LOCAL_MODEL = "local_model"
_ROWS = {
    PRIVATE_LABELS: "held-out rows with your labels",
    PUBLIC_LABELS: "held-out public rows with their file's labels",
    LOCAL_MODEL: "held-out public texts",
}


def measure(scores: np.ndarray, targets: np.ndarray, classes: bool, name: str = "accuracy") -> dict[str, Any]:
    """How often the best-scored candidate is the target's. `name` says what that is called for these targets."""
    hits = _hits(scores, targets)
    metrics: dict[str, Any] = {name: float(hits.mean()), f"{name}_interval": share_interval(hits.tolist())}
    if classes:
        groups = _groups(targets, classes)
        value, interval = _mean_over(groups, hits, lambda rows: share_interval(hits[rows].tolist()))
        metrics[f"balanced_{name}"] = value
        metrics[f"balanced_{name}_interval"] = interval
        metrics["chance"] = 1 / len(groups)
    else:
        metrics["chance"] = float(np.mean(1 / np.isfinite(scores).sum(1)))
    metrics["loss"] = cross_entropy(scores, targets, row_weights(targets, classes))[0]
    metrics["rows"] = len(hits)
    return metrics


def main_metric(classes: bool, name: str = "accuracy") -> str:
    return f"balanced_{name}" if classes else name


def compare(before: np.ndarray, after: np.ndarray, targets: np.ndarray, classes: bool) -> dict[str, Any]:
    """The change in the main metric over the same rows, and whether it is more than chance."""
    old = _hits(before, targets)
    new = _hits(after, targets)
    groups = _groups(targets, classes)
    change, interval = _mean_over(groups, new - old, lambda rows: change_interval(list(old[rows]), list(new[rows])))
    if interval[0] > 0:
        verdict = "better"
    elif interval[1] < 0:
        verdict = "worse"
    else:
        verdict = "unclear"
    return {"metric": main_metric(classes), "change": change, "interval": interval, "verdict": verdict}


def _hits(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return (scores.argmax(1) == targets.argmax(1)).astype(float)


def _groups(targets: np.ndarray, classes: bool) -> list[np.ndarray]:
    """A mask for each class that has rows, or else one for all rows."""
    golds = targets.argmax(1)
    return [golds == gold for gold in np.unique(golds)] if classes else [np.full(len(golds), True)]


def _mean_over(
    groups: list[np.ndarray], values: np.ndarray, interval_of: Callable[[np.ndarray], list[float]]
) -> tuple[float, list[float]]:
    """The mean of the groups' means. Their intervals' half-widths add in squares, each side for itself (MOVER)."""
    means = np.array([values[rows].mean() for rows in groups])
    lows, highs = np.transpose([interval_of(rows) for rows in groups])
    mean = float(means.mean())
    below = float(np.linalg.norm(means - lows)) / len(groups)
    above = float(np.linalg.norm(highs - means)) / len(groups)
    return mean, [mean - below, mean + above]


def describe(results: dict[str, Any]) -> str:
    if "metric" not in results:
        return "The budget allows no search, so z0 is kept."
    lines = []
    if "local_model" in results:
        lines.append(_describe_local_model(results["local_model"]))
    lines.append(_describe_scores(results))
    if results["kept"] == "z0":
        lines.append("On other held-out rows the search did clear harm, so z0 is kept.")
    if results["scored_on"] == LOCAL_MODEL:
        lines.append("That is no accuracy: the vector cannot be scored on your labels without sending your texts.")
    else:
        lines.append(_describe_change(results["comparison"]))
    return "\n".join(lines)


def _describe_local_model(metrics: dict[str, Any]) -> str:
    name = main_metric("balanced_accuracy" in metrics)
    rows = f"{metrics['rows']:,} {_ROWS[PRIVATE_LABELS]}"
    line = f"On {rows}, the local model's {name.replace('_', ' ')} is {_figure(metrics, name)}."
    if metrics[f"{name}_interval"][0] <= metrics["chance"]:
        line += " That may be chance, and the vector can learn only what this model has."
    return line


def _describe_scores(results: dict[str, Any]) -> str:
    name = results["metric"]
    title = name.replace("_", " ")
    if results["scored_on"] == LOCAL_MODEL:
        title += " with the local model"
    line = f"On {results['after']['rows']:,} {_ROWS[results['scored_on']]}, {title} is "
    line += f"{_figure(results['before'], name)} with z0"
    if "calibrated" in results:
        line += f", {_figure(results['calibrated'], name)} with calibration alone,"
    return f"{line} and {_figure(results['after'], name)} tuned."


def _describe_change(comparison: dict[str, Any]) -> str:
    low, high = comparison["interval"]
    change = f"{100 * comparison['change']:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
    meaning = {
        "better": "a gain that is more than chance",
        "worse": "a loss that is more than chance",
        "unclear": "within noise, so no gain is claimed",
    }
    return f"The change from z0 is {change}: {meaning[comparison['verdict']]}."


def _figure(metrics: dict[str, Any], name: str) -> str:
    low, high = metrics[f"{name}_interval"]
    return f"{metrics[name]:.1%} ({100 * low:.1f} to {100 * high:.1f})"
