"""More tasks for stage 1, made from the texts of the given ones. Each becomes one axis of z."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from hf_quzo.tasks import Example
from hf_quzo.tasks.template import Prompt

MOST_MADE_TASKS = 24
REORDERINGS, REWORDINGS = 3, 3  # of each classification task
VERDICTS = (("no", "yes"), ("bad", "good"), ("false", "true"), ("low", "high"), ("wrong", "right"), ("less", "more"))
MATCHES = (("unrelated", "related"), ("different", "same"), ("no", "yes"))
PAIR_TEMPLATE = ("Text 1: ", "\nText 2: ", "\nThe two texts are")
PAIRS, LONGEST_SPAN = 2_000, 20  # words

Wording = Callable[[Example], Example]


@dataclass
class Family:
    """Tasks that ask different things of the same prompts, which the model then reads once for all of them."""

    groups: list[list[Example]]  # drawn equally often: one for each class, or else one in all
    same_candidates: bool
    axes: dict[int, Wording] = field(default_factory=dict)

    def draw(self, chance: random.Random) -> Iterator[Example]:
        while True:
            yield from (chance.choice(group) for group in chance.sample(self.groups, len(self.groups)))


def families_of(tasks: Sequence[tuple[list[Example], bool]], chance: random.Random) -> list[Family]:
    """Takes each task's examples, and whether they are of classes. The given tasks get the first axes."""
    families = [Family(_by_class(rows) if classes else [rows], classes) for rows, classes in tasks]
    for axis, family in enumerate(families):
        family.axes[axis] = lambda example: example
    offers = [[(family, wording) for wording in _relabellings(family, chance)] for family in families]
    if pairs := _pairs([rows for rows, _ in tasks], chance):
        families.append(Family(_by_class(pairs), True))
        offers.insert(0, [(families[-1], _relabelled(words, [0, 1])) for words in MATCHES])
    in_turns = [offer for turn in zip_longest(*offers) for offer in turn if offer]
    for axis, (family, wording) in enumerate(in_turns[:MOST_MADE_TASKS], len(tasks)):
        family.axes[axis] = wording
    return families


def _by_class(examples: list[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.gold].append(example)
    return list(groups.values())


def _relabelled(words: tuple[str, ...], golds: list[int]) -> Wording:
    return lambda example: replace(example, candidates=words, gold=golds[example.gold or 0])


def _relabellings(family: Family, chance: random.Random) -> Iterator[Wording]:
    """The label words in other orders, and then one class against the rest in everyday words."""
    if not family.same_candidates:
        return
    words = family.groups[0][0].candidates
    classes = range(len(words))
    for first in chance.sample(classes, min(REORDERINGS, len(words))) if len(words) > 2 else ():
        swap = {first: (first + 1) % len(words), (first + 1) % len(words): first}
        yield _relabelled(words, [swap.get(gold, gold) for gold in classes])
    for turn, verdicts in enumerate(chance.sample(VERDICTS, REWORDINGS)):
        yield _relabelled(verdicts, [int(gold == turn % len(words)) for gold in classes])


def _pairs(tasks: list[list[Example]], chance: random.Random) -> list[Example]:
    """Do two spans come from one text? Both are always from one task, whose style would otherwise tell."""

    def span(words: list[str]) -> str:
        length = min(LONGEST_SPAN, 2 * len(words) // 3)
        start = chance.randint(0, min(LONGEST_SPAN, len(words) - length))
        return " ".join(words[start : start + length])

    texts = [dict.fromkeys(max(example.prompt.values, key=len) for example in rows) for rows in tasks]
    pools = [pool for task in texts if len(pool := [w for w in map(str.split, task) if len(w) >= 6]) > 1]
    pairs = []
    for index in range(PAIRS if pools else 0):
        first, other = chance.sample(chance.choice(pools), 2)
        prompt = Prompt(PAIR_TEMPLATE, (span(first), span(first if index % 2 else other)))
        pairs.append(Example(prompt, MATCHES[0], index % 2))
    return pairs
