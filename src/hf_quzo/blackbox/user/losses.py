"""The loss on the user's side, and how the small models that are fitted there minimise it."""

from collections.abc import Callable

import numpy as np

LARGEST_LOG_SCALE = 5.0


def cross_entropy(scores: np.ndarray, golds: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted mean, and its gradient with respect to the (rows, candidates) scores."""
    shifted = scores - scores.max(1, keepdims=True)
    log_probs, rows = shifted - np.log(np.exp(shifted).sum(1, keepdims=True)), np.arange(len(golds))
    gradient, weights = np.exp(log_probs), weights / weights.sum()
    gradient[rows, golds] -= 1
    return float(-log_probs[rows, golds] @ weights), gradient * weights[:, None]


def effective_rows(weights: np.ndarray) -> float:
    """How many rows of equal weight would say as much."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def minimised(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], prices: np.ndarray) -> np.ndarray:
    """The values with the least loss + Σ price·value². The first is the logarithm of a scale for the scores."""
    from scipy.optimize import minimize  # slow to import

    def penalised(values: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(values)
        return value + prices @ values**2, gradient + 2 * prices * values

    bounds = [(-LARGEST_LOG_SCALE, LARGEST_LOG_SCALE)] + [(None, None)] * (len(prices) - 1)
    return minimize(penalised, np.zeros(len(prices)), jac=True, method="L-BFGS-B", bounds=bounds).x
