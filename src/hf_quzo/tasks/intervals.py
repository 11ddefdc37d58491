"""95% intervals that stay honest on few rows.

A few rows that all agree have no spread, and a textbook interval would then claim certainty. So for a bounded score,
made-up rows of both extremes are added first, as Agresti and Coull do for a share, and Bonett and Price for a change.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

LEVEL = 0.95
_DRAWS = 2_000
_DRAWS_AT_ONCE = 200


def share_interval(outcomes: Sequence[float]) -> list[float]:
    """Wilson's interval for the share of ones among zeros and ones."""
    from scipy import stats  # slow to import

    test = stats.binomtest(int(sum(outcomes)), len(outcomes))
    return [float(bound) for bound in test.proportion_ci(LEVEL, "wilson")]


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's interval for a mean. One value says nothing of the spread, so it has none."""
    return _student(values) if len(values) > 1 else None


def bounded_mean_interval(values: Sequence[float]) -> list[float]:
    """For the mean of values from 0 to 1."""
    bounds = _around(fmean(values), _student([*values, 0, 0, 1, 1]))
    return np.clip(bounds, 0, 1).tolist()


def change_interval(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """For the mean change over the same rows, of values from 0 to 1."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    bounds = _around(fmean(changes), _student([*changes, -1, 1]))
    return np.clip(bounds, -1, 1).tolist()


def macro_f1_interval(f1: float, golds: Sequence[int], answers: Sequence[int]) -> list[float]:
    """By the Bayesian bootstrap, around the measured `f1`."""
    made_up = [(gold, answer) for gold, wrong in _class_pairs(golds, answers) for answer in (gold, wrong)]
    (draws,) = _macro_f1_draws(list(zip(golds, answers, strict=True)), made_up, made_up_rows=4)
    return _around(f1, _middle(draws))


def macro_f1_change_interval(
    change: float, golds: Sequence[int], before: Sequence[int], after: Sequence[int]
) -> list[float]:
    """By the Bayesian bootstrap, around the measured `change`. Both models' answers to a row stay together."""
    pairs = _class_pairs(golds, before, after)
    made_up = [row for gold, wrong in pairs for row in ((gold, gold, wrong), (gold, wrong, gold))]
    old, new = _macro_f1_draws(list(zip(golds, before, after, strict=True)), made_up, made_up_rows=2)
    return _around(change, _middle(new - old))


def _student(values: Sequence[float]) -> list[float]:
    from scipy import stats

    mean = fmean(values)
    margin = float(stats.t.ppf((1 + LEVEL) / 2, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values)))
    return [mean - margin, mean + margin]


def _around(value: float, bounds: Sequence[float]) -> list[float]:
    """The made-up rows pull an interval towards the middle, and it must still hold the measured value."""
    return [float(min(value, bounds[0])), float(max(value, bounds[1]))]


def _middle(draws: np.ndarray) -> list[float]:
    return np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()


def _class_pairs(*columns: Sequence[int]) -> list[tuple[int, int]]:
    """Each class that occurs, with another class. There are at least two, even if the rows show only one."""
    classes = sorted(set().union(*columns))
    if len(classes) == 1:
        classes.append(classes[0] + 1)
    return list(zip(classes, [*classes[1:], classes[0]], strict=True))


def _macro_f1_draws(
    rows: Sequence[tuple[int, ...]], made_up: Sequence[tuple[int, ...]], made_up_rows: float
) -> np.ndarray:
    """(models, draws). A row is its class and then each model's answer. The made-up ones share their weight."""
    counts = Counter(rows)
    cells = np.array([*counts, *made_up])
    sizes = [*counts.values(), *(made_up_rows / len(made_up) for _ in made_up)]
    classes = np.unique(cells)
    places = np.searchsorted(classes, cells)
    generator = np.random.default_rng(0)
    weights = (generator.gamma(sizes, size=(_DRAWS_AT_ONCE, len(cells))) for _ in range(_DRAWS // _DRAWS_AT_ONCE))
    return np.concatenate([_macro_f1(places, len(classes), part) for part in weights], axis=1)


def _macro_f1(cells: np.ndarray, classes: int, weights: np.ndarray) -> np.ndarray:
    """(models, draws), for (draws, cells) of weights."""
    offsets = classes * np.arange(len(weights))[:, None]

    def by_class(column: np.ndarray, values: np.ndarray) -> np.ndarray:
        sums = np.bincount((offsets + column).ravel(), values.ravel(), minlength=classes * len(weights))
        return sums.reshape(-1, classes)

    golds, *models = cells.T
    scores = []
    for answers in models:
        hits = by_class(golds, weights * (golds == answers))
        sizes = by_class(golds, weights) + by_class(answers, weights)
        scores.append((2 * hits / np.maximum(sizes, np.finfo(float).tiny)).mean(1))
    return np.array(scores)
