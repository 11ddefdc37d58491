"""Turns examples into requests that fit a server's limits, and keeps the replies so that none is paid for twice."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend, Input, Limits, Refused, Scores, Vector, without_middle
from hf_quzo.errors import check_format_version
from hf_quzo.tasks import Example

JOURNAL_VERSION = 2


def as_input(example: Example, limits: Limits) -> Input:
    """All that is sent of a row: its prompt and its candidates, in an order that says nothing of the answer."""
    text = without_middle(str(example.prompt), limits.characters)
    return {"text": text, "candidates": [candidate[: limits.characters] for candidate in example.candidates]}


class Requests:
    """Scores examples through a back end.

    Args:
        backend: A `BlackBoxClient` or a `Provider`.
        journal: A file that keeps the replies, from which a repeated request is answered.
    """

    def __init__(self, backend: Backend, journal: Path | None = None) -> None:
        self.backend = backend
        self.info = backend.info()
        known = vars(Limits())
        self.limits = Limits(**{name: value for name, value in self.info["limits"].items() if name in known})
        self.truncated: set[Example] = set()  # those that had to be cut to fit the server
        self._journal = journal
        self._entries = {entry["key"]: entry for entry in self._read_journal()}

    def scores(self, vectors: Sequence[Vector], examples: Sequence[Example]) -> np.ndarray:
        """(vectors, examples, candidates), with -inf where a row has fewer candidates than others."""
        width = max(len(example.candidates) for example in examples)
        table = np.full((len(vectors), len(examples), width), -np.inf)
        # Vectors go together only where that saves work, since a kill loses the request in flight.
        together = self.limits.vectors if self.info.get("layout") == "deep" else 1
        for members, rows in product(_slices(len(vectors), together), _slices(len(examples), self.limits.inputs)):
            replies = self._ask(vectors[members], examples[rows])
            for part, reply in zip(table[members, rows], replies, strict=True):
                for row, scores in zip(part, reply, strict=True):
                    row[: len(scores)] = scores
        self.truncated.update(example for example in examples if len(str(example.prompt)) > self.limits.characters)
        return table

    def _ask(self, vectors: Sequence[Vector], examples: Sequence[Example]) -> list[list[list[float]]]:
        inputs = [as_input(example, self.limits) for example in examples]
        keys = [_digest([self.info["fingerprint"], self.limits.tokens, vector, inputs]) for vector in vectors]
        if all(key in self._entries for key in keys):
            replies = Scores((self._entries[key]["scores"] for key in keys), self._entries[keys[0]]["truncated"])
        else:
            try:
                replies = self.backend.score(vectors, inputs, truncate=True)
            except Refused as refusal:
                if refusal.status != 413 or len(inputs) == len(vectors) == 1:
                    raise
                return self._ask_in_halves(vectors, examples)
            self._write_journal(keys, replies)
        self.truncated.update(examples[index] for index in _truncated_in(replies))
        return replies

    def _ask_in_halves(self, vectors: Sequence[Vector], examples: Sequence[Example]) -> list[list[list[float]]]:
        if len(examples) == 1:
            half = len(vectors) // 2
            return self._ask(vectors[:half], examples) + self._ask(vectors[half:], examples)
        half = len(examples) // 2
        firsts = self._ask(vectors, examples[:half])
        seconds = self._ask(vectors, examples[half:])
        return [first + second for first, second in zip(firsts, seconds, strict=True)]

    def _write_journal(self, keys: list[str], replies: Scores) -> None:
        if self._journal is None:
            return
        shared = {"format_version": JOURNAL_VERSION, "truncated": _truncated_in(replies)}
        with self._journal.open("a", encoding="utf-8") as file:
            for key, reply in zip(keys, replies, strict=True):
                # The line break comes first, in case the line before was cut short.
                file.write("\n" + json.dumps({**shared, "key": key, "scores": reply}))

    def _read_journal(self) -> Iterator[dict[str, Any]]:
        if self._journal is None or not self._journal.exists():
            return
        for line in self._journal.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            check_format_version(entry.get("format_version"), JOURNAL_VERSION, str(self._journal))
            yield entry


def _truncated_in(replies: Scores) -> list[int]:
    return getattr(replies, "truncated", [])  # a user's own back end may answer with plain lists


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def _digest(request: Any) -> str:
    return hashlib.sha256(json.dumps(request).encode()).hexdigest()
