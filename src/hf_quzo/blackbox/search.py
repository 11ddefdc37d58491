"""The search for a vector. It is a function of its seed and of the scores that it is told, so it can be replayed."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hf_quzo.blackbox.protocol import DECIMALS, LARGEST_VALUE, Vector

SCORE_SPREAD = 0.25  # nats between a population's scores: well above their noise, and still nearly linear
LONGEST_MOVE = 3.0  # in units of one member's distance from the mean
REMEMBERED_BATCHES = 32
CAUTION = 1.0  # the price of a move, against the summed loss of a batch


def cross_entropy(scores: np.ndarray, golds: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted mean, and its gradient with respect to the (rows, candidates) scores."""
    shifted = scores - scores.max(1, keepdims=True)
    log_probs, rows = shifted - np.log(np.exp(shifted).sum(1, keepdims=True)), np.arange(len(golds))
    gradient, weights = np.exp(log_probs), weights / weights.sum()
    gradient[rows, golds] -= 1
    return float(-log_probs[rows, golds] @ weights), gradient * weights[:, None]


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Even with a generator of its own, cma draws from numpy's global one. It also warns of what does not apply."""
    state = np.random.get_state()
    np.random.seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        np.random.set_state(state)


class _LinearModel(NamedTuple):
    """Rows' scores as the population's mean, plus a mix of each member's (rows, candidates) change."""

    centre: np.ndarray
    changes: np.ndarray
    golds: np.ndarray
    weights: np.ndarray

    def best_mix(self, caution: float) -> np.ndarray:
        from scipy.optimize import minimize

        price = caution * (self.weights**2).sum() / self.weights.sum() ** 2  # over the effective number of rows

        def penalised(mix: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = cross_entropy(self.centre + np.tensordot(mix, self.changes, 1), self.golds, self.weights)
            return loss + price * mix @ mix, np.tensordot(self.changes, gradient, 2) + 2 * price * mix

        mix = minimize(penalised, np.zeros(len(self.changes)), jac=True, method="L-BFGS-B").x
        return mix * min(1.0, LONGEST_MOVE / (np.linalg.norm(mix) + 1e-12))


class Search:
    """CMA-ES. When `guided`, its mean then moves to the best point of a linear model of every row's scores.

    Plain CMA-ES learns only the order of a population's losses. The model takes a number for each row and candidate.
    """

    @_contained()
    def __init__(
        self, z0: Vector, step_size: float, population: int, seed: int, guided: bool, same_candidates: bool = False
    ) -> None:
        import cma  # slow to import

        chance = np.random.default_rng(seed)  # cma's own seeding reads 0 as the clock
        options = {"popsize": population, "seed": np.nan, "randn": lambda *shape: chance.standard_normal(shape)}
        options |= {"verbose": -9, "verb_log": 0, "CMA_mirrors": 0} | ({"AdaptSigma": False} if guided else {})
        self._strategy: Any = cma.CMAEvolutionStrategy(z0, step_size, options)
        self._guided, self._asked = guided, list[np.ndarray]()
        self._same_candidates, self._earlier = same_candidates, list[tuple[np.ndarray, np.ndarray, np.ndarray]]()

    @property
    def best_guess(self) -> Vector:
        return _as_sent(self._strategy.mean)

    @_contained()
    def ask(self) -> list[Vector]:
        self._asked = self._strategy.ask()
        return [_as_sent(member) for member in self._asked]

    @_contained()
    def tell(self, scores: np.ndarray, golds: np.ndarray, weights: np.ndarray) -> float:
        """Takes (members, rows, candidates) scores, and returns the population's mean loss."""
        strategy, losses = self._strategy, [cross_entropy(member, golds, weights)[0] for member in scores]
        members, start = np.array(self._asked), np.array(strategy.mean)
        strategy.tell(self._asked, losses)
        if self._guided:
            real = np.isfinite(scores[0])
            changes = np.where(real, scores, 0) - np.where(real, scores, 0).mean(0)
            changes = real * (changes - changes.sum(2, keepdims=True) / real.sum(1, keepdims=True))
            model = _LinearModel(scores.mean(0), changes, golds, weights)
            model = self._with_earlier_rows(model) if self._same_candidates else model
            mix = model.best_mix(CAUTION * (1 + strategy.countiter / 8))  # later batches should count for less
            strategy.mean = start + mix @ (members - members.mean(0))
            strategy.sigma *= np.clip(SCORE_SPREAD / (np.sqrt((changes[:, real] ** 2).mean()) + 1e-12), 0.5, 2)
            strategy.sigma = min(strategy.sigma, 30.0)
        return float(np.mean(losses))

    def _with_earlier_rows(self, model: _LinearModel) -> _LinearModel:
        """A vector mostly raises or lowers a class for all rows alike, so every row seen so far can judge that part."""
        level, shared = model.centre.mean(0), model.changes.mean(1, keepdims=True)
        earlier = [_LinearModel(level + own, shared.repeat(len(own), 1), *truth) for own, *truth in self._earlier]
        self._earlier = [*self._earlier[-REMEMBERED_BATCHES:], (model.centre - level, model.golds, model.weights)]
        centres, changes, golds, weights = zip(model, *earlier, strict=True)
        return _LinearModel(np.vstack(centres), np.concatenate(changes, 1), np.hstack(golds), np.hstack(weights))


def _as_sent(values: np.ndarray) -> Vector:
    return np.clip(values, -LARGEST_VALUE, LARGEST_VALUE).round(DECIMALS).tolist()
