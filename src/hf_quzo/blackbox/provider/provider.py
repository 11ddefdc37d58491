"""The provider's side without HTTP: checks a request, and scores or generates with a user's vector."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hf_quzo.blackbox.pool import load_pool
from hf_quzo.blackbox.protocol import (
    DECIMALS,
    LARGEST_VALUE,
    VERSION,
    Input,
    Limits,
    PublicText,
    Refused,
    Scores,
    Vector,
    without_middle,
)
from hf_quzo.blackbox.provider.base_model import joint_fingerprint, open_base
from hf_quzo.blackbox.provider.deep import DeepPromptedModel
from hf_quzo.blackbox.provider.generator import PromptGenerator
from hf_quzo.blackbox.provider.prompted import PromptedModel, Tokens
from hf_quzo.errors import QuZOError
from hf_quzo.modeling.adapters import fingerprint
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.template import Prompt

TOKENS_PER_PASS = 1024  # short passes let several users take turns


class Plan(NamedTuple):
    """A checked request. Each pass, when it is run, fills in its part of the scores."""

    passes: list[Callable[[], None]]
    scores: Scores


class Provider:
    """Scores and generates under users' vectors. `CBPTuner` takes one in place of a client.

    Args:
        model: A causal model.
        tokenizer: Its tokenizer.
        generator: The `PromptGenerator` that was trained for it.
        limits: What a request may hold.
        pool: The public texts that users may fetch.

    Example:
        ```python
        CBPTuner(Provider.open("generator"), CBPConfig("vector")).tune("tickets.csv")
        ```
    """

    in_process = True  # so a tuner may show it private texts: they go nowhere

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        generator: Any,
        limits: Limits | None = None,
        pool: Sequence[PublicText] = (),
    ) -> None:
        self._encoder = Encoder(tokenizer, model.config, 2**30)
        if self._encoder.family != "causal":
            raise QuZOError("CBP-Tuning needs a causal language model, such as HuggingFaceTB/SmolLM2-135M.")
        self.layout = getattr(generator, "layout", "prefix")
        self.model: PromptedModel
        if self.layout == "deep":
            self.model = DeepPromptedModel(model, generator)
            room = self._encoder.max_length
        else:
            self.model = PromptedModel(model, generator)
            room = self._encoder.max_length - generator.tokens
        limits = limits or Limits()
        self.limits = replace(limits, tokens=min(limits.tokens, room))
        self.pool = list(pool)
        self.fingerprint = joint_fingerprint(fingerprint(model), generator)
        self._computing = threading.Lock()
        self._tokenizing = threading.Lock()

    @classmethod
    def open(cls, folder: str | Path, model: str | None = None, limits: Limits | None = None) -> "Provider":
        """A saved generator, with its public texts and the model that it was trained for.

        Args:
            folder: From `pretrain`.
            model: Where that model is, if it is a local one that has moved or this is another machine.
            limits: What a request may hold.
        """
        generator = PromptGenerator.load(folder)
        pool = load_pool(Path(folder).expanduser())
        loaded, tokenizer = open_base(generator, model)
        return cls(loaded, tokenizer, generator.to(loaded.device), limits, pool)

    def info(self) -> dict[str, Any]:
        """What `GET /v1/info` gives."""
        return {
            "version": VERSION,
            "fingerprint": self.fingerprint,
            "layout": self.layout,
            "z0": [round(value, DECIMALS) for value in self.model.generator.z0.tolist()],
            "limits": asdict(self.limits),
        }

    def public_texts(self) -> list[PublicText]:
        """What `GET /v1/public_texts` gives."""
        return self.pool

    def score(self, vectors: Sequence[Vector], inputs: Sequence[Input], *, truncate: bool = False) -> Scores:
        """Each candidate's mean log-probability a token, by vector, input and candidate.

        Args:
            vectors: Each as long as z0.
            inputs: Each a `text` and its `candidates`.
            truncate: Cut the middle out of a text that is too long, rather than refuse it.
        """
        plan = self.plan(vectors, inputs, truncate)
        for run in plan.passes:
            run()
        return plan.scores

    def generate(self, vector: Vector, texts: Sequence[str], max_new_tokens: int = 32) -> list[str]:
        """The texts' greedy continuations.

        Args:
            vector: As long as z0.
            texts: To continue.
            max_new_tokens: The longest continuation.
        """
        return [run() for run in self.plan_generation(vector, texts, max_new_tokens)]

    def plan(self, vectors: Sequence[Vector], inputs: Sequence[Input], truncate: bool) -> Plan:
        """`score`, checked whole and not yet run. Vectors that can share the reading of a text share a pass."""
        self._check_count("vectors", len(vectors))
        self._check_count("inputs", len(inputs))
        checked = [self._vector(vector) for vector in vectors]
        rows = []
        work = 0
        for item in inputs:
            self._check_count("candidates", len(item["candidates"]))
            rows.append(self.encode(item["text"], item["candidates"], truncate))
            work += len(vectors) * rows[-1].work
            self._check_count("work", work)

        truncated = [index for index, row in enumerate(rows) if row.is_truncated]
        scores = Scores(([[] for _ in rows] for _ in vectors), truncated)
        work_per_vector = max(self.model.work(row, 1) - self.model.work(row, 0) for row in rows)
        together = max(1, TOKENS_PER_PASS // work_per_vector) if self.layout == "deep" else 1
        passes: list[Callable[[], None]] = []
        for start in range(0, len(checked), together):
            group = checked[start : start + together]
            for batch in _batches(rows, [self.model.work(row, len(group)) for row in rows]):
                passes.append(partial(self._score_batch, group, batch, scores[start : start + together]))
        return Plan(passes, scores)

    def plan_generation(self, vector: Vector, texts: Sequence[str], length: int) -> list[Callable[[], str]]:
        """`generate`, checked whole and not yet run."""
        self._check_count("inputs", len(texts))
        self._check_count("new_tokens", length)
        z = self._vector(vector)
        contexts = [self.encode(text, [], truncate=False).context for text in texts]
        self._check_count("tokens", max(map(len, contexts)) + length)
        return [partial(self._continue, z, context, length) for context in contexts]

    def encode(self, text: str, candidates: Sequence[str], truncate: bool) -> Tokens:
        """A text that is too long is refused, or with `truncate` loses its middle."""
        if max(map(len, [text, *candidates])) > self.limits.characters:
            raise Refused(413, f"A text is past the limit of {self.limits.characters} characters. Shorten it.")
        prompt = Prompt(("", ""), (text,))
        with self._tokenizing:
            context = self._encoder.tokenize(prompt)[0]
            answers = [list(self._encoder.answer(prompt, candidate, remember=False)) for candidate in candidates]
        if not text.strip() or not context or not all(answers) or not all(map(str.strip, candidates)):
            raise Refused(422, "A text or a candidate is empty.")
        length = len(context) + max(map(len, answers), default=0)
        if truncate and length > self.limits.tokens:
            answers = [answer[: self.limits.tokens // 2] for answer in answers]
            room = self.limits.tokens - max(map(len, answers), default=0)
            return Tokens(without_middle(context, room), answers, is_truncated=True)
        self._check_count("tokens", length)
        return Tokens(context, answers)

    def _check_count(self, name: str, count: int) -> None:
        limit = getattr(self.limits, name)
        if count < 1:
            raise Refused(422, f"A request needs 1 or more {name}.")
        if count > limit:
            raise Refused(413, f"The request is past the limit on {name}, which is {limit}. Send less at a time.")

    def _vector(self, values: Vector) -> torch.Tensor:
        size = len(self.model.generator.z0)
        if len(values) != size:
            raise Refused(422, f"A vector must have {size} values, not {len(values)}.")
        if not all(abs(value) <= LARGEST_VALUE for value in values):
            raise Refused(422, f"A vector's values must be finite, and within ±{LARGEST_VALUE:g}.")
        return torch.tensor(values, dtype=torch.float32)

    def _score_batch(
        self, vectors: list[torch.Tensor], batch: dict[int, Tokens], tables: list[list[list[float]]]
    ) -> None:
        """Writes into each vector's table, at the numbers of the batch's inputs."""
        with self._computing, torch.no_grad():
            scores = self.model.scores_under(vectors, list(batch.values()))
        for table, rows in zip(tables, scores, strict=True):
            if not torch.cat(rows).isfinite().all():
                raise Refused(422, "A vector makes the model overflow. Stay nearer to z0.")
            for index, row in zip(batch, rows, strict=True):
                table[index] = row.tolist()

    def _continue(self, z: torch.Tensor, context: list[int], length: int) -> str:
        with self._computing, torch.no_grad():
            tokens = self.model.continuation(z, context, length, self._encoder.pad_id)
        with self._tokenizing:
            return self._encoder.tokenizer.decode(tokens, skip_special_tokens=True)


def _batches(rows: list[Tokens], work: list[int]) -> Iterator[dict[int, Tokens]]:
    """Rows of like length together."""
    batch: dict[int, Tokens] = {}
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].context)):
        if batch and sum(work[member] for member in batch) + work[index] > TOKENS_PER_PASS:
            yield batch
            batch = {}
        batch[index] = rows[index]
    yield batch
