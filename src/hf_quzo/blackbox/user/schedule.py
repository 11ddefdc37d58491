"""How a budget of evaluations is spent. No label is looked at, as the order of the rows would then give it away."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

MIN_POPULATION = 4
MAX_POPULATION = 64
CMA_POPULATION = 20
MIN_BUDGET = MIN_POPULATION + 2  # one generation, and one batch under z0 and the tuned vector
MIN_ROWS = 3  # one to search on, one to choose by and one to score
ROWS_PER_AXIS = 8  # more axes can express more, and leave fewer rows to learn them from
MAX_FINAL_BATCHES = 16
SCORED_SHARE = 0.2
CHOOSING_SHARE = 0.1


class Schedule(NamedTuple):
    """Row numbers. At the end, `calibrating` and `scored` are evaluated under z0 and under the tuned vector."""

    population: int
    batches: list[list[int]]  # one for each generation
    calibrating: list[int]
    choosing: int  # how many of those, from the first on, the search never sees; they choose the vector to keep
    scored: list[int]  # for the report alone
    evaluations: int


def guided_population(budget: int, batch_size: int) -> int:
    balanced = round(math.sqrt(budget * batch_size / ROWS_PER_AXIS))
    return max(MIN_POPULATION, min(balanced, budget // 4, MAX_POPULATION))


def rows_wanted(budget: int, batch_size: int, population: int) -> int:
    """How many rows it takes for the search never to meet one twice."""
    searched = max(2, budget // population) * batch_size
    return math.ceil(searched / (1 - SCORED_SHARE - CHOOSING_SHARE))


def schedule_for(rows: int, budget: int, batch_size: int, population: int, seed: int) -> Schedule:
    rng = random.Random(seed)
    order = rng.sample(range(rows), rows)
    final_batches = min(max(1, budget // 12), MAX_FINAL_BATCHES)
    final_rows = max(2, final_batches * batch_size)
    scored = order[: _share_of(rows, SCORED_SHARE, final_rows // 2)]
    others = order[len(scored) :]
    calibrating = others[: final_rows - len(scored)]
    choosing = _share_of(rows, CHOOSING_SHARE, len(calibrating))

    final_evaluations = 2 * math.ceil((len(scored) + len(calibrating)) / batch_size)
    population = min(population, budget - final_evaluations)
    generations = (budget - final_evaluations) // population
    stream = _batches(others[choosing:], batch_size, rng)
    batches = [next(stream) for _ in range(generations)]
    return Schedule(population, batches, calibrating, choosing, scored, generations * population + final_evaluations)


def _share_of(rows: int, share: float, most: int) -> int:
    return min(max(1, int(share * rows)), most)


def _batches(rows: list[int], size: int, rng: random.Random) -> Iterator[list[int]]:
    size = min(size, len(rows))
    while True:
        order = rng.sample(rows, len(rows))
        for start in range(0, len(rows) - size + 1, size):
            yield order[start : start + size]
