"""Chooses rows: those to hold out, and a few of each class."""

import random
from collections import Counter, defaultdict

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.task import Example

_HELD_OUT_SHARE = 0.1
_MAX_HELD_OUT = 2_000  # enough for an interval of two points either way


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split off a tenth, evenly over the classes, and always the same tenth for the same rows.

    Rows with the same prompt stay together, or the held-out score would reward remembering them.
    """
    twins: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        twins[str(example.prompt), example.candidates].append(index)
    if len(twins) < 2:
        raise QuZOError("There are too few different rows to hold some out for scoring. Add rows, or give --eval_data.")
    groups = list(twins.values())
    random.Random(0).shuffle(groups)
    groups.sort(key=lambda group: examples[group[0]].gold or 0)
    left = Counter(examples[group[0]].gold for group in groups)
    share = min(_HELD_OUT_SHARE, _MAX_HELD_OUT / len(examples))
    held: set[int] = set()
    seen = 0
    for group in groups:
        seen += len(group)
        gold = examples[group[0]].gold
        if len(held) + len(group) / 2 <= share * seen and left[gold] > 1:  # a class keeps a row to train on
            held.update(group)
            left[gold] -= 1
    held = held or set(max(groups, key=lambda group: left[examples[group[0]].gold]))
    train = [example for index, example in enumerate(examples) if index not in held]
    return train, [examples[index] for index in sorted(held)]


def take_shots(examples: list[Example], shots: int, *, per_class: bool = True, seed: int = 0) -> list[Example]:
    """Up to `shots` random examples of each class, or that many in all."""
    if shots < 1:
        raise QuZOError(f"shots must be 1 or more, not {shots}.")
    counts: Counter[int | None] = Counter()
    chosen = []
    for example in random.Random(seed).sample(examples, len(examples)):
        group = example.gold if per_class else None
        counts[group] += 1
        if counts[group] <= shots:
            chosen.append(example)
    return chosen
