"""More tasks for stage 1, made from the texts of the given ones. Each becomes one axis of z."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from typing import NamedTuple

from hf_quzo.tasks import Example
from hf_quzo.tasks.template import Prompt

MAX_SYNTHETIC_TASKS = 24
REORDERINGS = 3  # of each classification task
REWORDINGS = 3
VERDICTS = (("no", "yes"), ("bad", "good"), ("false", "true"), ("low", "high"), ("wrong", "right"), ("less", "more"))
MATCHES = (("unrelated", "related"), ("different", "same"), ("no", "yes"))
PAIR_TEMPLATE = ("Text 1: ", "\nText 2: ", "\nThe two texts are")
PAIRS = 2_000
MIN_TEXT_WORDS = 6
MAX_SPAN_WORDS = 20

Relabelling = Callable[[Example], Example]


class GivenTask(NamedTuple):
    examples: list[Example]
    has_classes: bool


@dataclass
class Family:
    """Tasks that ask different things of the same prompts, which the model then reads once for all of them."""

    groups: list[list[Example]]  # drawn equally often: one for each class, or else one in all
    same_candidates: bool
    axes: dict[int, Relabelling] = field(default_factory=dict)

    def draw(self, rng: random.Random) -> Iterator[Example]:
        while True:
            for group in rng.sample(self.groups, len(self.groups)):
                yield rng.choice(group)


def families_of(tasks: Sequence[GivenTask], rng: random.Random) -> list[Family]:
    """The given tasks get the first axes. The families then take turns at the next ones."""
    families = []
    offers = []
    for axis, (examples, has_classes) in enumerate(tasks):
        family = Family(_by_class(examples) if has_classes else [examples], has_classes, {axis: _unchanged})
        families.append(family)
        offers.append([(family, relabelling) for relabelling in _relabellings(family, rng)])
    pairs = _pairs([examples for examples, _ in tasks], rng)
    if pairs:
        family = Family(_by_class(pairs), same_candidates=True)
        families.append(family)
        offers.insert(0, [(family, _relabelled(words, [0, 1])) for words in MATCHES])
    in_turns = [offer for offer in chain.from_iterable(zip_longest(*offers)) if offer]
    for axis, (family, relabelling) in enumerate(in_turns[:MAX_SYNTHETIC_TASKS], len(tasks)):
        family.axes[axis] = relabelling
    return families


def _by_class(examples: list[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.gold].append(example)
    return list(groups.values())


def _unchanged(example: Example) -> Example:
    return example


def _relabelled(words: tuple[str, ...], golds: list[int]) -> Relabelling:
    return lambda example: replace(example, candidates=words, gold=golds[example.gold or 0])


def _relabellings(family: Family, rng: random.Random) -> Iterator[Relabelling]:
    """The label words in other orders, and then one class against the rest in everyday words."""
    if not family.same_candidates:
        return
    words = family.groups[0][0].candidates
    classes = range(len(words))
    if len(words) > 2:
        for first in rng.sample(classes, min(REORDERINGS, len(words))):
            second = (first + 1) % len(words)
            swap = {first: second, second: first}
            yield _relabelled(words, [swap.get(gold, gold) for gold in classes])
    for turn, verdicts in enumerate(rng.sample(VERDICTS, REWORDINGS)):
        yield _relabelled(verdicts, [int(gold == turn % len(words)) for gold in classes])


def _pairs(tasks: list[list[Example]], rng: random.Random) -> list[Example]:
    """Do two spans come from one text? Both are always from one task, whose style would otherwise tell."""

    def span(words: list[str]) -> str:
        length = min(MAX_SPAN_WORDS, 2 * len(words) // 3)
        start = rng.randint(0, min(MAX_SPAN_WORDS, len(words) - length))
        return " ".join(words[start : start + length])

    texts_by_task = [texts for texts in map(_long_texts, tasks) if len(texts) > 1]
    if not texts_by_task:
        return []
    pairs = []
    for index in range(PAIRS):
        first, other = rng.sample(rng.choice(texts_by_task), 2)
        is_match = index % 2
        second = first if is_match else other
        pairs.append(Example(Prompt(PAIR_TEMPLATE, (span(first), span(second))), MATCHES[0], is_match))
    return pairs


def _long_texts(examples: list[Example]) -> list[list[str]]:
    """The words of each different main text."""
    texts = dict.fromkeys(max(example.prompt.values, key=len) for example in examples)
    return [words for words in map(str.split, texts) if len(words) >= MIN_TEXT_WORDS]
