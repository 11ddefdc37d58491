"""Finds the public texts that stand in for the private rows."""

import random
import re
from collections.abc import Sequence

from hf_quzo.blackbox.pool import check_pool_size, texts_of
from hf_quzo.blackbox.protocol import PublicText
from hf_quzo.blackbox.user.private import PrivateData
from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Classification, Example, Task, TaskOptions, UnusableRow
from hf_quzo.tasks.cells import label_key
from hf_quzo.tasks.files import Source, read_splits
from hf_quzo.tasks.template import Prompt, parse


def examples_from_file(source: Source, task: Task, encoding: str | None) -> list[Example]:
    """By the task's own columns if the file has them, and then with any labels that it has too."""
    table = read_splits(source, task.input_columns, encoding)[0]
    check_pool_size(len(table.rows))
    try:
        for name in task.input_columns:
            table.column(name)
    except QuZOError:
        return examples_from_pool(texts_of(table, TaskOptions()), task)
    examples = []
    for row in table.rows:
        for labelled in (True, False):
            try:
                examples.append(task.example(row, labelled=labelled))
                break
            except UnusableRow:
                continue
    return examples


def examples_from_pool(pool: Sequence[PublicText], task: Task) -> list[Example]:
    """The texts that can fill the task's template. One with fields to spare gives its longest, in their order."""
    fixed, slots = parse(task.template)
    names = list(dict.fromkeys(slots))
    examples = []
    for text in pool:
        fields = [field for field in text["fields"] if field]
        candidates = task.label_words if isinstance(task, Classification) else tuple(text["options"])
        if len(fields) < len(names) or len(candidates) < 2 or not all(candidates):
            continue
        while len(fields) > len(names):
            fields.remove(min(fields, key=len))
        values = tuple(fields[names.index(slot)] for slot in slots)
        examples.append(Example(Prompt(fixed, values), candidates))
    return examples


def without_private(examples: list[Example], private: PrivateData) -> list[Example]:
    """Leaves out each example whose main text is in a private row, apart from case, spacing and punctuation."""
    secrets = {_letters(value) for example in private.examples for value in example.prompt.values}
    return [example for example in examples if _letters(max(example.prompt.values, key=len)) not in secrets]


def _letters(text: str) -> str:
    key = label_key(text)
    return re.sub(r"\W", "", key) or key


def draw(examples: list[Example], count: int, seed: int) -> list[Example]:
    """Up to `count`, at random. The provider sees which, so the private rows have no say in it."""
    return random.Random(seed).sample(examples, min(count, len(examples)))
