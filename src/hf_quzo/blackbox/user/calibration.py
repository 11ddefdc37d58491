"""An affine map of the label scores, fitted on the user's side. It undoes a model's taste for some label words."""

from dataclasses import dataclass

import numpy as np

from hf_quzo.blackbox.user.losses import MAX_LOG_SCALE, cross_entropy, effective_rows, minimize_with_l2
from hf_quzo.errors import QuZOError

FOLDS = 8
# L2 penalties, against the summed loss of the rows.
SCALE_PENALTY = 0.5
BIAS_PENALTY = 0.1
MIXING_PENALTY = 0.05  # for each class, on letting one label's score count towards another


@dataclass(frozen=True)
class Calibration:
    """scores · matrix + bias"""

    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[-1] != len(self.bias):
            counts = f"{len(self.bias)} labels, and its task has {scores.shape[-1]}"
            raise QuZOError(f"The vector was calibrated for {counts}. Restore its quzo_task.json, or tune it again.")
        return scores @ self.matrix + self.bias

    @classmethod
    def fit(cls, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> "Calibration":
        """With few rows it stays near to taking each label's mean score away."""
        classes = scores.shape[1]
        means = np.average(scores, 0, weights)
        centred = scores - means

        def unpack(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            bias = values[1 : 1 + classes]
            mixing = values[1 + classes :].reshape(classes, classes)
            return np.exp(values[0]) * np.eye(classes) + mixing, bias

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            matrix, bias = unpack(values)
            value, gradient = cross_entropy(centred @ matrix + bias, targets, weights)
            by_matrix = centred.T @ gradient
            by_log_scale = np.exp(values[0]) * by_matrix.trace()
            return value, np.r_[by_log_scale, gradient.sum(0), by_matrix.ravel()]

        penalties = np.r_[SCALE_PENALTY, np.full(classes, BIAS_PENALTY), np.full(classes**2, MIXING_PENALTY * classes)]
        # Scores that differ little have a local minimum near the scale 1, where they would be all but ignored.
        spread = (centred - centred.mean(1, keepdims=True)).std()
        log_scale = -np.log(np.clip(spread, np.exp(-MAX_LOG_SCALE), 1))
        matrix, bias = unpack(minimize_with_l2(loss, penalties / effective_rows(weights), log_scale))
        return cls(matrix, bias - means @ matrix)


def apply_calibration(calibration: Calibration | None, scores: np.ndarray) -> np.ndarray:
    return scores if calibration is None else calibration(scores)


def cross_calibrated(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's scores, calibrated without a look at its own label."""
    calibrated = scores.copy()
    rows = np.arange(len(scores))
    for fold in np.array_split(rows, min(FOLDS, len(rows))):
        others = np.delete(rows, fold)
        if len(others):
            calibration = Calibration.fit(scores[others], targets[others], weights[others])
            calibrated[fold] = calibration(scores[fold])
    return calibrated
