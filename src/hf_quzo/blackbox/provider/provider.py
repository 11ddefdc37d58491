"""The provider's side without HTTP: checks a request, and scores or generates with a user's vector."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from hf_quzo.blackbox.protocol import DECIMALS, LARGEST_VALUE, VERSION, Input, Limits, Refused, Scores, Vector
from hf_quzo.blackbox.provider.deep import DeepPromptedModel
from hf_quzo.blackbox.provider.generator import PromptGenerator
from hf_quzo.blackbox.provider.prompted import PromptedModel, Tokens
from hf_quzo.errors import QuZOError
from hf_quzo.modeling.adapters import fingerprint
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.template import Prompt
from hf_quzo.workflow.opening import open_model, open_tokenizer

TOKENS_A_PASS = 1024  # short passes let several users take turns
Found = list[tuple[int, list[float]]]  # (number of the input, its scores)
Pass = Callable[[], Found]


class Provider:
    """Scores and generates under users' vectors. `CBPTuner` takes one in place of a client.

    Args:
        model: A causal model.
        tokenizer: Its tokenizer.
        generator: The `PromptGenerator` that was trained for it.
        limits: What a request may hold.

    Example:
        ```python
        CBPTuner(Provider.open("generator"), CBPConfig("vector")).tune("tickets.csv")
        ```
    """

    def __init__(self, model: Any, tokenizer: Any, generator: Any, limits: Limits | None = None) -> None:
        self._encoder, self.layout = Encoder(tokenizer, model.config, 2**30), getattr(generator, "layout", "prefix")
        if self._encoder.family != "causal":
            raise QuZOError("CBP-Tuning needs a causal language model, such as HuggingFaceTB/SmolLM2-135M.")
        deep, limits = self.layout == "deep", limits or Limits()
        self.model = (DeepPromptedModel if deep else PromptedModel)(model, generator)
        room = self._encoder.max_length - (0 if deep else generator.tokens)
        self.limits = replace(limits, tokens=min(limits.tokens, room))
        self.codes = fingerprint(model)
        digest = hashlib.sha256(self.codes.encode())
        for tensor in generator.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        self.fingerprint = digest.hexdigest()
        self._computing, self._tokenizing = threading.Lock(), threading.Lock()

    @classmethod
    def open(cls, folder: str | Path, model: str | None = None, limits: Limits | None = None) -> "Provider":
        """A saved generator with the model that it was trained for. `model` says where that is now, if it has moved."""
        generator = PromptGenerator.load(folder)
        name, base = model or generator.base["name"], generator.base
        hub: dict[str, Any] = {"revision": base.get("revision") if name == base["name"] else None}
        loaded = open_model(
            name,
            weights=base["weights"],
            activations=base["activations"],
            dtype=base["dtype"],
            recipe=base.get("recipe", 1),
            **hub,
        )
        if fingerprint(loaded) != base["codes_sha256"]:
            raise QuZOError(f"{name} is not the model that {folder} was trained for. Give that one as --model.")
        return cls(loaded, open_tokenizer(name, **hub), generator.to(loaded.device), limits)

    def info(self) -> dict[str, Any]:
        z0 = [round(value, DECIMALS) for value in self.model.generator.z0.tolist()]
        identity = {"version": VERSION, "fingerprint": self.fingerprint, "layout": self.layout}
        return identity | {"z0": z0, "limits": asdict(self.limits)}

    def score(self, vectors: Sequence[Vector], inputs: Sequence[Input], *, truncate: bool = False) -> Scores:
        return [
            in_order([found for run in passes for found in run()]) for passes in self.plan(vectors, inputs, truncate)
        ]

    def generate(self, vector: Vector, texts: Sequence[str], max_new_tokens: int = 32) -> list[str]:
        return [run() for run in self.plan_generation(vector, texts, max_new_tokens)]

    def plan(self, vectors: Sequence[Vector], inputs: Sequence[Input], truncate: bool) -> list[list[Pass]]:
        """Checks the whole request, and returns each vector's passes, not yet run.

        Vectors that can share the reading of a text are scored together, by whichever of their passes comes first.
        """
        self._check_count("vectors", len(vectors))
        self._check_count("inputs", len(inputs))
        checked, rows, work = [self._vector(vector) for vector in vectors], list[Tokens](), 0
        for item in inputs:
            self._check_count("candidates", len(item["candidates"]))
            rows.append(self.encode(item["text"], item["candidates"], truncate))
            self._check_count("work", work := work + len(vectors) * rows[-1].work)
        longest = max(self.model.work(row, 1) - self.model.work(row, 0) for row in rows)
        together = max(1, TOKENS_A_PASS // longest) if self.layout == "deep" else 1
        plans: list[list[Pass]] = []
        for group in (checked[start : start + together] for start in range(0, len(checked), together)):
            batches = _batches(rows, [self.model.work(row, len(group)) for row in rows])
            shared = [cache(partial(self._score_batch, group, batch)) for batch in batches]
            plans += [[partial(_part_of, run, member) for run in shared] for member in range(len(group))]
        return plans

    def plan_generation(self, vector: Vector, texts: Sequence[str], length: int) -> list[Callable[[], str]]:
        self._check_count("inputs", len(texts))
        self._check_count("new_tokens", length)
        z, contexts = self._vector(vector), [self.encode(text, [], False).context for text in texts]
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
        if truncate:
            answers = [answer[: self.limits.tokens // 2] for answer in answers]
        room = self.limits.tokens - max(map(len, answers), default=0)
        if truncate and len(context) > room:
            context = context[: room // 2] + context[len(context) - (room - room // 2) :]
        self._check_count("tokens", len(context) + self.limits.tokens - room)
        return Tokens(context, answers)

    def _check_count(self, name: str, count: int) -> None:
        if count < 1:
            raise Refused(422, f"A request needs 1 or more {name}.")
        if count > (limit := getattr(self.limits, name)):
            raise Refused(413, f"The request is past the limit on {name}, which is {limit}. Send less at a time.")

    def _vector(self, values: Vector) -> torch.Tensor:
        if len(values) != (size := len(self.model.generator.z0)):
            raise Refused(422, f"A vector must have {size} values, not {len(values)}.")
        if not all(abs(value) <= LARGEST_VALUE for value in values):
            raise Refused(422, f"A vector's values must be finite, and within ±{LARGEST_VALUE:g}.")
        return torch.tensor(values, dtype=torch.float32)

    def _score_batch(self, vectors: list[torch.Tensor], batch: dict[int, Tokens]) -> list[Found]:
        with self._computing, torch.no_grad():
            scores = self.model.scores_under(vectors, list(batch.values()))
        if not all(torch.cat(rows).isfinite().all() for rows in scores):
            raise Refused(422, "A vector makes the model overflow. Stay nearer to z0.")
        return [[(index, row.tolist()) for index, row in zip(batch, rows, strict=True)] for rows in scores]

    def _continue(self, z: torch.Tensor, context: list[int], length: int) -> str:
        with self._computing, torch.no_grad():
            tokens = self.model.continuation(z, context, length, self._encoder.pad_id)
        with self._tokenizing:
            return self._encoder.tokenizer.decode(tokens, skip_special_tokens=True)


def in_order(found: Found) -> list[list[float]]:
    return [scores for _, scores in sorted(found)]


def _part_of(run: Callable[[], list[Found]], member: int) -> Found:
    return run()[member]


def _batches(rows: list[Tokens], work: list[int]) -> Iterator[dict[int, Tokens]]:
    """Rows of like length together."""
    batch: dict[int, Tokens] = {}
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index].context)):
        if batch and sum(work[member] for member in batch) + work[index] > TOKENS_A_PASS:
            yield batch
            batch = {}
        batch[index] = rows[index]
    yield batch
