"""Turns examples into requests that fit a server's limits, and keeps the replies so that none is paid for twice."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend, Input, Limits, Refused, Scores, Vector
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.tasks import Example

JOURNAL_VERSION = 1


def as_input(example: Example, limits: Limits) -> Input:
    """All that is sent of a row: its prompt and its candidates, in an order that says nothing of the answer."""
    prompt, longest = example.prompt, 3 * limits.tokens
    while len(str(prompt)) > longest and any(prompt.values):
        prompt = prompt.shortened(len(str(prompt)) - longest)
    return {"text": str(prompt), "candidates": [candidate[:longest] for candidate in example.candidates]}


class Requests:
    def __init__(self, backend: Backend, journal: Path | None = None) -> None:
        self.backend, self.journal, self.info = backend, journal, backend.info()
        known = vars(Limits())
        self.limits = Limits(**{name: value for name, value in self.info["limits"].items() if name in known})
        self._replies: dict[str, Any] = dict(self._read_journal())

    def scores(self, vector: Vector, examples: Sequence[Example]) -> np.ndarray:
        """(examples, candidates), with -inf where a row has fewer candidates than others."""
        return self.scores_under([vector], examples)[0]

    def scores_under(self, vectors: Sequence[Vector], examples: Sequence[Example]) -> np.ndarray:
        """(vectors, examples, candidates). Vectors go together only where that saves work: a kill loses a request."""
        inputs = [as_input(example, self.limits) for example in examples]
        table = np.full((len(vectors), len(inputs), max(len(item["candidates"]) for item in inputs)), -np.inf)
        together = self.limits.vectors if self.info.get("layout") == "deep" else 1
        for members, rows in product(_slices(len(vectors), together), _slices(len(inputs), self.limits.inputs)):
            for part, reply in zip(table[members, rows], self._ask(vectors[members], inputs[rows]), strict=True):
                for row, scores in zip(part, reply, strict=True):
                    row[: len(scores)] = scores
        return table

    def _ask(self, vectors: Sequence[Vector], inputs: list[Input]) -> Scores:
        keys = [_digest([self.info["fingerprint"], vector, inputs]) for vector in vectors]
        if all(key in self._replies for key in keys):
            return [self._replies[key] for key in keys]
        try:
            replies = self.backend.score(vectors, inputs, truncate=True)
        except Refused as refusal:
            if refusal.status != 413 or len(inputs) == len(vectors) == 1:
                raise
            replies = self._ask_in_halves(vectors, inputs)
        if self.journal is not None:
            with self.journal.open("a", encoding="utf-8") as file:  # the line break first, after a line cut short
                for key, reply in zip(keys, replies, strict=True):
                    file.write("\n" + json.dumps({"format_version": JOURNAL_VERSION, "key": key, "scores": reply}))
        return replies

    def _ask_in_halves(self, vectors: Sequence[Vector], inputs: list[Input]) -> Scores:
        if len(inputs) == 1:
            return self._ask(vectors[: len(vectors) // 2], inputs) + self._ask(vectors[len(vectors) // 2 :], inputs)
        halves = self._ask(vectors, inputs[: len(inputs) // 2]), self._ask(vectors, inputs[len(inputs) // 2 :])
        return [first + second for first, second in zip(*halves, strict=True)]

    def _read_journal(self) -> Iterator[tuple[str, Any]]:
        for line in self.journal.read_bytes().splitlines() if self.journal and self.journal.exists() else ():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            check_format_version(entry.get("format_version"), JOURNAL_VERSION, str(self.journal))
            yield entry["key"], entry["scores"]


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _digest(request: Any) -> str:
    return hashlib.sha256(json.dumps(request).encode()).hexdigest()


def check_has_candidates(examples: Sequence[Example]) -> None:
    if not all(example.candidates for example in examples):
        raise QuZOError("Tuning for generation would send your answers to the server. Use classes or multiple choice.")
