"""The rows of stage 1: those that fit, in a batch for each step."""

import random
from collections.abc import Iterator
from itertools import cycle, islice

from hf_quzo.blackbox.protocol import Refused
from hf_quzo.blackbox.provider.deep import TaskBatch
from hf_quzo.blackbox.provider.prompted import Tokens
from hf_quzo.blackbox.provider.provider import Provider
from hf_quzo.blackbox.provider.synthetic_tasks import GivenTask, families_of
from hf_quzo.tasks import Example

TOKENS_PER_STEP = 512  # so that a step takes the same time on any task
MIN_BATCH_ROWS = 4  # under a deep prompt, a row's scores are judged against their batch's mean

Row = tuple[Tokens, int]  # with its right candidate


def encode(provider: Provider, example: Example, truncate: bool = True) -> Row:
    """Only a synthetic task's words can still take a row that `fits` past the limit."""
    tokens = provider.encode(str(example.prompt), example.candidates or (example.answer,), truncate)
    return tokens, example.gold or 0


def fits(provider: Provider, example: Example) -> bool:
    try:
        encode(provider, example, truncate=False)
    except Refused:
        return False
    return True


def prefix_batches(provider: Provider, tasks: list[GivenTask], steps: int, rng: random.Random) -> Iterator[list[Row]]:
    """Every task is drawn equally often, and all train z0."""
    for _ in range(steps):
        rows = []
        work = 0
        while work < TOKENS_PER_STEP:
            tokens, gold = encode(provider, rng.choice(rng.choice(tasks).examples))
            rows.append((tokens, gold))
            work += tokens.work + provider.model.generator.tokens * len(tokens.stems)
        yield rows


def deep_batches(
    provider: Provider, tasks: list[GivenTask], steps: int, rng: random.Random
) -> Iterator[list[TaskBatch]]:
    """The families take turns. A step has a batch for each task of one, all on the same prompts."""
    generator = provider.model.generator
    dimensions = len(generator.z0)
    families = families_of(tasks, rng)
    generator.clear([axis % dimensions for family in families for axis in family.axes])
    streams = [(family, family.draw(rng)) for family in families]
    for family, examples in islice(cycle(streams), steps):
        batches = [TaskBatch(axis % dimensions, [], family.same_candidates) for axis in family.axes]
        work = 0
        while work < TOKENS_PER_STEP or len(batches[0].rows) < MIN_BATCH_ROWS:
            example = next(examples)
            for batch, relabelling in zip(batches, family.axes.values(), strict=True):
                tokens, gold = encode(provider, relabelling(example))
                batch.rows.append((tokens, gold))
                work += sum(1 + len(stem) for stem in tokens.stems)
            work += len(tokens.context)
        yield batches
