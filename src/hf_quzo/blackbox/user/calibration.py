"""An affine map of the label scores, fitted on the user's side. It undoes a model's taste for some label words."""

from dataclasses import dataclass

import numpy as np

from hf_quzo.blackbox.user.losses import cross_entropy, effective_rows, minimised
from hf_quzo.errors import QuZOError

FOLDS = 8
MIXING_PRICE = 0.05  # for each class, on letting one label's score count towards another
BIAS_PRICE, SCALE_PRICE = 0.1, 0.5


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
    def fit(cls, scores: np.ndarray, golds: np.ndarray, weights: np.ndarray) -> "Calibration":
        """With few rows it stays near to taking each label's mean score away."""
        count, level = scores.shape[1], np.average(scores, 0, weights)
        centred, eye = scores - level, np.eye(count)
        prices = np.r_[SCALE_PRICE, np.full(count, BIAS_PRICE), np.full(count**2, MIXING_PRICE * count)]

        def parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.exp(values[0]) * eye + values[1 + count :].reshape(count, count), values[1 : 1 + count]

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            matrix, bias = parts(values)
            value, slopes = cross_entropy(centred @ matrix + bias, golds, weights)
            by_entry = centred.T @ slopes
            return value, np.r_[np.exp(values[0]) * by_entry.trace(), slopes.sum(0), by_entry.ravel()]

        matrix, bias = parts(minimised(loss, prices / effective_rows(weights)))
        return cls(matrix, bias - level @ matrix)


def cross_calibrated(scores: np.ndarray, golds: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """The first `count` rows' scores, each calibrated without a look at its own label."""
    calibrated, rows = scores[:count].copy(), np.arange(len(scores))
    for fold in np.array_split(rows[:count], min(FOLDS, count)):
        others = np.delete(rows, fold)
        if len(others):
            calibrated[fold] = Calibration.fit(scores[others], golds[others], weights[others])(scores[fold])
    return calibrated
