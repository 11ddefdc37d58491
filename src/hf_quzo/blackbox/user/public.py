"""Finds the public texts that stand in for the private rows."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from hf_quzo.blackbox.pool import check_pool_size, texts_of
from hf_quzo.blackbox.protocol import PublicText
from hf_quzo.blackbox.user.private import PrivateData
from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Classification, Example, Task, TaskOptions, UnusableRow
from hf_quzo.tasks.cells import label_key
from hf_quzo.tasks.files import Source, read_splits
from hf_quzo.tasks.template import Prompt, parse

COMPARED_CHARACTERS = 500
MAX_COMPARED_ROWS = 5_000
NOISE = 3.0  # added to the private rows' summed features, in which one row has the length 1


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


def choose_from_pool(examples: list[Example], private: PrivateData, wanted: int, seed: int) -> list[Example]:
    """Half at most. If all came back, one that did not would show the provider that it is also a private one."""
    return choose_near(examples, private, min(wanted, len(examples) // 2), seed)


def choose_near(examples: list[Example], private: PrivateData, count: int, seed: int) -> list[Example]:
    """`count` examples, drawn from the twice as many that are most like the private rows as a whole.

    The provider sees which are chosen. So no single row picks its neighbours, and the draw is seeded with a digest of
    the private rows, which the provider cannot repeat.
    """
    digest = hashlib.sha256(repr((seed, private.examples)).encode()).digest()
    rng = np.random.default_rng(int.from_bytes(digest))
    near = np.arange(len(examples))
    if 0 < 2 * count < len(examples):
        likeness = _likeness(examples, private.examples, rng)
        near = np.argsort(-likeness, kind="stable")[: 2 * count]
    return [examples[index] for index in rng.permutation(near)[:count]]


def _likeness(public: list[Example], private: list[Example], rng: np.random.Generator) -> np.ndarray:
    """Of each public example, along the direction from the public mean to the private one, in TF-IDF features."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    # Runs of characters serve languages that put no spaces between words too.
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
    public_features = vectorizer.fit_transform(map(_text, public))
    compared = rng.permutation(len(private))[:MAX_COMPARED_ROWS]
    private_features = vectorizer.transform(_text(private[index]) for index in compared)
    private_sum = np.ravel(private_features.sum(0)) + rng.normal(0, NOISE, private_features.shape[1])
    direction = private_sum / len(compared) - np.ravel(public_features.mean(0))
    return public_features @ direction


def _text(example: Example) -> str:
    return " ".join(example.prompt.values)[:COMPARED_CHARACTERS]
