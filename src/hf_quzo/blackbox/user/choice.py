"""Whether to calibrate a vector, and whether the search did harm. The rows that are reported have no say here."""

from typing import NamedTuple

import numpy as np

from hf_quzo.blackbox.user.calibration import Calibration, cross_calibrated
from hf_quzo.blackbox.user.losses import cross_entropy, log_probs_of, row_losses
from hf_quzo.tasks.intervals import mean_interval


class Calibrated(NamedTuple):
    scores: np.ndarray  # out of fold
    calibration: Calibration | None = None


def calibrate_if_better(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibrated:
    """Judged by cross-validation: by accuracy, and then by loss."""

    def merit(table: np.ndarray) -> tuple[float, float]:
        return _accuracy(table, targets, weights), -cross_entropy(table, targets, weights)[0]

    out_of_fold = cross_calibrated(scores, targets, weights)
    if merit(out_of_fold) > merit(scores):
        return Calibrated(out_of_fold, Calibration.fit(scores, targets, weights))
    return Calibrated(scores)


def is_clearly_worse(tuned: np.ndarray, untuned: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> bool:
    """No more accurate, and with a loss that is higher by more than chance."""
    if _accuracy(tuned, targets, weights) > _accuracy(untuned, targets, weights):
        return False
    rises = row_losses(log_probs_of(tuned), targets) - row_losses(log_probs_of(untuned), targets)
    interval = mean_interval((weights * rises).tolist())
    return interval is not None and interval[0] > 0


def _accuracy(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    hits = targets[np.arange(len(scores)), scores.argmax(1)]
    return float(np.average(hits, weights=weights))
