"""Turns examples into requests that fit a server's limits, and keeps the replies so that none is paid for twice."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend, Input, Limits, Refused, Vector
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
        inputs = [as_input(example, self.limits) for example in examples]
        parts = [inputs[start : start + self.limits.inputs] for start in range(0, len(inputs), self.limits.inputs)]
        table = np.full((len(inputs), max(len(item["candidates"]) for item in inputs)), -np.inf)
        for row, scores in zip(table, [row for part in parts for row in self._ask(vector, part)], strict=True):
            row[: len(scores)] = scores
        return table

    def _ask(self, vector: Vector, inputs: list[Input]) -> list[list[float]]:
        """One vector a request, so that a kill loses one evaluation at most."""
        key = hashlib.sha256(json.dumps([self.info["fingerprint"], vector, inputs]).encode()).hexdigest()
        if key in self._replies:
            return self._replies[key]
        try:
            reply = self.backend.score([vector], inputs, truncate=True)[0]
        except Refused as refusal:
            if refusal.status != 413 or len(inputs) == 1:
                raise
            reply = self._ask(vector, inputs[: len(inputs) // 2]) + self._ask(vector, inputs[len(inputs) // 2 :])
        if self.journal is not None:
            with self.journal.open("a", encoding="utf-8") as file:  # the line break first, after a line cut short
                file.write("\n" + json.dumps({"format_version": JOURNAL_VERSION, "key": key, "scores": reply}))
        return reply

    def _read_journal(self) -> Iterator[tuple[str, Any]]:
        for line in self.journal.read_bytes().splitlines() if self.journal and self.journal.exists() else ():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            check_format_version(entry.get("format_version"), JOURNAL_VERSION, str(self.journal))
            yield entry["key"], entry["scores"]


def check_has_candidates(examples: Sequence[Example]) -> None:
    if not all(example.candidates for example in examples):
        raise QuZOError("Tuning for generation would send your answers to the server. Use classes or multiple choice.")
