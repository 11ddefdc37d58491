"""The search for a vector. It is a function of its seed and of the scores that it is told, so it can be replayed."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hf_quzo.blackbox.protocol import DECIMALS, LARGEST_VALUE, Vector
from hf_quzo.blackbox.user.calibration import BIAS_PENALTY, SCALE_PENALTY
from hf_quzo.blackbox.user.losses import cross_entropy, effective_rows, minimize_with_l2

SCORE_SPREAD = 0.15  # nats by which a step should move the scores: well above their noise, and still nearly linear
CENTRE_WEIGHT = 4  # in members: about the variance of a step's effect over that of int8 activations' noise
MAX_STEP = 300.0
MOVE_PENALTY = 1.0  # on the square of the distance from z0, in steps, against the summed loss of the rows


class Search:
    """Proposes a population of vectors, and learns from their scores on a batch.

    Args:
        z0: Where to start.
        step_size: The length of the first steps.
        population: Vectors at a time.
        seed: For the proposals.
        guided: Fit a linear model of every row's scores. Otherwise it is CMA-ES, which learns only the order of the
            members' losses.
        calibrated: The scores will be calibrated, so that what raises a label for all rows alike does not count.
    """

    def __init__(
        self, z0: Vector, step_size: float, population: int, seed: int, guided: bool, calibrated: bool = False
    ) -> None:
        method = _GaussNewton if guided else _Evolution
        self._method = method(np.array(z0, dtype=float), step_size, population, np.random.default_rng(seed))
        self._calibrated = calibrated

    @property
    def best_guess(self) -> Vector:
        return _as_sent(self._method.mean)

    def ask(self) -> list[Vector]:
        return [_as_sent(member) for member in self._method.ask()]

    def tell(self, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, rows: Sequence[int]) -> float:
        """Return the population's mean loss.

        Args:
            scores: (members, rows, candidates).
            targets: (rows, candidates), the probabilities to match.
            weights: Of the rows.
            rows: Their numbers, so that one that comes again is not counted twice.
        """
        spread = _spread(scores)
        if self._calibrated and len(rows) > 1:
            scores = scores - scores.mean(1, keepdims=True)
        losses = [cross_entropy(member, targets, weights)[0] for member in scores]
        self._method.tell(_Batch(rows, scores, targets, weights, losses, self._calibrated, spread))
        return float(np.mean(losses))


class _Batch(NamedTuple):
    rows: Sequence[int]
    scores: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    losses: list[float]
    calibrated: bool
    spread: float  # of the members' scores around the first one's


class _LinearRow(NamedTuple):
    at_z0: np.ndarray  # (candidates,)
    slopes: np.ndarray  # (candidates, axes)
    targets: np.ndarray
    weight: float


def _changes(scores: np.ndarray) -> np.ndarray:
    """From the first member to each other one, less what all of a row's candidates share.

    The first one's rounding noise would be in every change, so it is blended with the mean of all, which lies near it.
    """
    is_candidate = np.isfinite(scores[0])
    scores = np.where(is_candidate, scores, 0)
    centre = (scores.sum(0) + CENTRE_WEIGHT * scores[0]) / (len(scores) + CENTRE_WEIGHT)
    changes = scores[1:] - centre
    shared = changes.sum(2, keepdims=True) / is_candidate.sum(1, keepdims=True)
    return is_candidate * (changes - shared)


def _spread(scores: np.ndarray) -> float:
    changes = _changes(scores)[:, np.isfinite(scores[0])]
    return float(np.sqrt((changes**2).mean()))


class _GaussNewton:
    """A population is the mean, and one step from it along each of z's first axes.

    That gives each row's scores as a linear function of z. The mean moves to the best point for all rows so far.
    """

    def __init__(self, z0: np.ndarray, step: float, population: int, rng: np.random.Generator) -> None:
        self._z0 = z0
        self._step = step
        self._rng = rng
        self._axes = np.eye(len(z0))[np.arange(population - 1) % len(z0)]
        self._move = np.zeros(len(self._axes))  # from z0, along each axis
        self._steps = np.zeros(len(self._axes))  # that were last asked for
        self._rows: dict[int, _LinearRow] = {}

    @property
    def mean(self) -> np.ndarray:
        return self._z0 + self._move @ self._axes

    def ask(self) -> list[np.ndarray]:
        self._steps = self._step * self._rng.choice([-1, 1], len(self._axes))  # so that curvature cancels
        return [self.mean, *(self.mean + self._steps[:, None] * self._axes)]

    def tell(self, batch: _Batch) -> None:
        slopes = np.moveaxis(_changes(batch.scores), 0, 2) / self._steps
        at_z0 = batch.scores[0] - slopes @ self._move
        for index, row in enumerate(batch.rows):
            self._rows[row] = _LinearRow(at_z0[index], slopes[index], batch.targets[index], batch.weights[index])
        growth = np.clip(SCORE_SPREAD / (batch.spread + 1e-12), 0.25, 4)
        self._step = min(self._step * growth, MAX_STEP)
        self._move = self._step * self._best_move(batch.calibrated)

    def _best_move(self, calibrated: bool) -> np.ndarray:
        """In steps. The scores' scale is fitted with it, and under calibration a bias for each label too."""
        rows = self._rows.values()
        at_z0 = np.array([row.at_z0 for row in rows])
        slopes = self._step * np.ascontiguousarray([row.slopes for row in rows])
        targets = np.array([row.targets for row in rows])
        weights = np.array([row.weight for row in rows])
        is_candidate = np.isfinite(at_z0)
        at_z0[~is_candidate] = 0
        candidates = at_z0.shape[1]

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            scale = np.exp(values[0])
            bias = values[1 : 1 + candidates]
            move = values[1 + candidates :]
            scores = scale * (at_z0 + slopes @ move)
            value, gradient = cross_entropy(np.where(is_candidate, scores + bias, -np.inf), targets, weights)
            by_log_scale = (gradient * scores).sum()
            by_bias = gradient.sum(0) if calibrated else np.zeros(candidates)
            by_move = scale * np.tensordot(gradient, slopes, 2)
            return value, np.r_[by_log_scale, by_bias, by_move]

        penalties = np.r_[SCALE_PENALTY, np.full(candidates, BIAS_PENALTY), np.full(len(self._axes), MOVE_PENALTY)]
        return minimize_with_l2(loss, penalties / effective_rows(weights))[1 + candidates :]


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
    def __init__(self, z0: np.ndarray, step: float, population: int, rng: np.random.Generator) -> None:
        import cma  # slow to import

        options = {
            "popsize": population,
            "seed": np.nan,  # cma's own seeding reads 0 as the clock
            "randn": lambda *shape: rng.standard_normal(shape),
            "verbose": -9,
            "verb_log": 0,
            "CMA_mirrors": 0,
        }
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
