"""The search for a vector. It is a function of its seed and of the scores that it is told, so it can be replayed."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_quzo.blackbox.protocol import DECIMALS, LARGEST_VALUE, Vector
from hf_quzo.blackbox.user.calibration import BIAS_PRICE, SCALE_PRICE
from hf_quzo.blackbox.user.losses import cross_entropy, effective_rows, minimised

SCORE_SPREAD = 0.15  # nats by which a step should move the scores: well above their noise, and still nearly linear
CENTRE_WEIGHT = 4  # in members: about the variance of a step's effect over that of int8 activations' noise
LONGEST_STEP = 300.0
MOVE_PRICE = 1.0  # for the square of the distance from z0, in steps, against the summed loss of the rows


class Search:
    """Proposes a population of vectors, and learns from their scores on a batch.

    Args:
        z0: Where to start.
        step_size: The first.
        population: Vectors at a time.
        seed: For the proposals.
        guided: Fit a linear model of every row's scores. Otherwise it is CMA-ES, which learns only the order of the
            members' losses.
        same_candidates: The scores will be calibrated, so that what raises a label for all rows alike does not count.
    """

    def __init__(
        self, z0: Vector, step_size: float, population: int, seed: int, guided: bool, same_candidates: bool = False
    ) -> None:
        kind = _GaussNewton if guided else _Evolution
        self._method = kind(np.array(z0, dtype=float), step_size, population, np.random.default_rng(seed))
        self._calibrated, self._rows_seen = same_candidates, 0

    @property
    def best_guess(self) -> Vector:
        return _as_sent(self._method.mean)

    def ask(self) -> list[Vector]:
        return [_as_sent(member) for member in self._method.ask()]

    def tell(
        self, scores: np.ndarray, golds: np.ndarray, weights: np.ndarray, rows: Sequence[int] | None = None
    ) -> float:
        """Takes (members, rows, candidates) scores, and returns the population's mean loss.

        `rows` numbers the rows, so that one that comes again is not counted twice.
        """
        rows = range(self._rows_seen, self._rows_seen + len(golds)) if rows is None else rows
        self._rows_seen += len(golds)
        judged = scores - scores.mean(1, keepdims=True) if self._calibrated and len(golds) > 1 else scores
        losses = [cross_entropy(member, golds, weights)[0] for member in judged]
        self._method.tell(_Batch(rows, judged, golds, weights, losses, self._calibrated, _spread(scores)))
        return float(np.mean(losses))


class _Batch(NamedTuple):
    rows: Sequence[int]
    scores: np.ndarray
    golds: np.ndarray
    weights: np.ndarray
    losses: list[float]
    calibrated: bool
    spread: float  # of the members' scores around the first one's


def _changes(scores: np.ndarray) -> np.ndarray:
    """From the first member to each other one, less what all of a row's candidates share.

    The first one's rounding noise would be in every change, so it is blended with the mean of all, which lies near it.
    """
    real = np.isfinite(scores[0])
    scores = np.where(real, scores, 0)
    changes = scores[1:] - (scores.sum(0) + CENTRE_WEIGHT * scores[0]) / (len(scores) + CENTRE_WEIGHT)
    return real * (changes - changes.sum(2, keepdims=True) / real.sum(1, keepdims=True))


def _spread(scores: np.ndarray) -> float:
    return float(np.sqrt((_changes(scores)[:, np.isfinite(scores[0])] ** 2).mean()))


class _GaussNewton:
    """A population is the mean, and one step from it along each of z's first axes.

    That gives each row's scores as a linear function of z. The mean moves to the best point for all rows so far.
    """

    def __init__(self, z0: np.ndarray, step: float, population: int, chance: np.random.Generator) -> None:
        self._z0, self._step, self._chance = z0, step, chance
        self._axes = np.eye(len(z0))[np.arange(population - 1) % len(z0)]
        self._move = self._steps = np.zeros(len(self._axes))
        self._rows: dict[int, tuple[np.ndarray, np.ndarray, int, float]] = {}  # scores at z0, slopes, gold, weight

    @property
    def mean(self) -> np.ndarray:
        return self._z0 + self._move @ self._axes

    def ask(self) -> list[np.ndarray]:
        self._steps = self._step * self._chance.choice([-1, 1], len(self._axes))  # so that curvature cancels
        return [self.mean, *(self.mean + self._steps[:, None] * self._axes)]

    def tell(self, batch: _Batch) -> None:
        slopes = np.moveaxis(_changes(batch.scores), 0, 2) / self._steps
        at_z0 = batch.scores[0] - slopes @ self._move
        self._rows |= zip(batch.rows, zip(at_z0, slopes, batch.golds, batch.weights, strict=True), strict=True)
        self._step = min(self._step * np.clip(SCORE_SPREAD / (batch.spread + 1e-12), 0.25, 4), LONGEST_STEP)
        self._move = self._step * self._best_move(batch.calibrated)

    def _best_move(self, calibrated: bool) -> np.ndarray:
        """In steps. The scores' scale is fitted with it, and under calibration a bias for each label too."""
        starts, slopes_by_row, *truth = zip(*self._rows.values(), strict=True)
        (golds, weights), count = map(np.array, truth), max(map(len, starts))
        real = np.arange(count) < np.array([len(start) for start in starts])[:, None]
        at_z0, slopes = np.full(real.shape, -np.inf), np.zeros((*real.shape, len(self._axes)))
        at_z0[real], slopes[real] = np.concatenate(starts), self._step * np.concatenate(slopes_by_row)
        real = np.isfinite(at_z0)
        at_z0[~real] = 0

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            scale, bias, move = np.exp(values[0]), values[1 : 1 + count], values[1 + count :]
            scores = scale * (at_z0 + slopes @ move)
            value, gradient = cross_entropy(np.where(real, scores + bias, -np.inf), golds, weights)
            by_move = scale * np.tensordot(gradient, slopes, 2)
            return value, np.r_[(gradient * scores).sum(), gradient.sum(0) * calibrated, by_move]

        prices = np.r_[SCALE_PRICE, np.full(count, BIAS_PRICE), np.full(len(self._axes), MOVE_PRICE)]
        return minimised(loss, prices / effective_rows(weights))[1 + count :]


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


class _Evolution:
    @_contained()
    def __init__(self, z0: np.ndarray, step: float, population: int, chance: np.random.Generator) -> None:
        import cma  # slow to import

        # cma's own seeding reads 0 as the clock
        options = {"popsize": population, "seed": np.nan, "randn": lambda *shape: chance.standard_normal(shape)}
        options |= {"verbose": -9, "verb_log": 0, "CMA_mirrors": 0}
        self._strategy: Any = cma.CMAEvolutionStrategy(z0, step, options)
        self._asked: list[np.ndarray] = []

    @property
    def mean(self) -> np.ndarray:
        return self._strategy.mean

    @_contained()
    def ask(self) -> list[np.ndarray]:
        self._asked = self._strategy.ask()
        return self._asked

    @_contained()
    def tell(self, batch: _Batch) -> None:
        self._strategy.tell(self._asked, batch.losses)


def _as_sent(values: np.ndarray) -> Vector:
    return np.clip(values, -LARGEST_VALUE, LARGEST_VALUE).round(DECIMALS).tolist()
