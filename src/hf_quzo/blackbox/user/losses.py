"""The loss on the user's side, and how the small models that are fitted there minimize it.

Scores and targets are (rows, candidates). A row's targets add up to 1: a label, or a local model's probabilities.
A row with fewer candidates than others has scores of -inf and targets of 0 in the remaining places.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hf_quzo.tasks import Example

MAX_LOG_SCALE = 5.0


def log_probs_of(scores: np.ndarray) -> np.ndarray:
    from scipy.special import log_softmax  # slow to import

    return log_softmax(scores, axis=-1)


def row_losses(log_probs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return -(np.where(targets > 0, log_probs, 0) * targets).sum(1)


def cross_entropy(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted mean, and its gradient with respect to the scores."""
    log_probs = log_probs_of(scores)
    shares = weights / weights.sum()
    gradient = (np.exp(log_probs) - targets) * shares[:, None]
    return float(row_losses(log_probs, targets) @ shares), gradient


def label_targets(examples: Sequence[Example]) -> np.ndarray:
    targets = np.zeros((len(examples), max(len(example.candidates) for example in examples)))
    for row, example in zip(targets, examples, strict=True):
        row[example.gold] = 1
    return targets


def row_weights(targets: np.ndarray, balanced: bool) -> np.ndarray:
    """With `balanced`, every class weighs the same in all. One with less than a row counts as having one."""
    if not balanced:
        return np.ones(len(targets))
    return targets @ (1 / np.maximum(targets.sum(0), 1))


def effective_rows(weights: np.ndarray) -> float:
    """How many rows of equal weight would say as much."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def minimize_with_l2(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]], penalties: np.ndarray, log_scale: float = 0.0
) -> np.ndarray:
    """The values with the least loss + Σ penalty·value².

    The first is the logarithm of a scale for the scores, and starts at `log_scale`. The others start at 0.
    """
    from scipy.optimize import minimize  # slow to import

    def penalized(values: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(values)
        return value + penalties @ values**2, gradient + 2 * penalties * values

    bounds = [(-MAX_LOG_SCALE, MAX_LOG_SCALE)] + [(None, None)] * (len(penalties) - 1)
    start = np.r_[log_scale, np.zeros(len(penalties) - 1)]
    return minimize(penalized, start, jac=True, method="L-BFGS-B", bounds=bounds).x
