"""How a budget of evaluations is spent. No label is looked at, as the order of the rows would then give it away."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

SMALLEST_POPULATION, CMA_POPULATION, LARGEST_POPULATION = 4, 20, 64
ROWS_AN_AXIS = 8  # more axes can express more, and leave fewer rows to learn them from
MOST_CHECKED_BATCHES = 8


class Schedule(NamedTuple):
    checked: list[int]  # rows that are scored at the end, under z0 and the tuned vector
    held_out: int  # how many of them, from the first on, the search never sees
    population: int
    batches: list[list[int]]  # one for each generation
    evaluations: int


def guided_population(budget: int, batch_size: int) -> int:
    balanced = round(math.sqrt(budget * batch_size / ROWS_AN_AXIS))
    return max(SMALLEST_POPULATION, min(balanced, budget // 4, LARGEST_POPULATION))


def schedule_for(rows: int, budget: int, batch_size: int, population: int, seed: int) -> Schedule:
    chance = random.Random(seed)
    order = chance.sample(range(rows), rows)
    checked = order[: batch_size * min(max(1, budget // 20), MOST_CHECKED_BATCHES)]
    held_out, checks = min(max(1, rows // 5), len(checked)), 2 * math.ceil(len(checked) / batch_size)
    population = min(population, budget - checks)
    generations, stream = (budget - checks) // population, _batches(order[held_out:], batch_size, chance)
    batches = [next(stream) for _ in range(generations)]
    return Schedule(checked, held_out, population, batches, generations * population + checks)


def _batches(rows: list[int], size: int, chance: random.Random) -> Iterator[list[int]]:
    size = min(size, len(rows))
    while True:
        order = chance.sample(rows, len(rows))
        yield from (order[start : start + size] for start in range(0, len(rows) - size + 1, size))
