"""The usual sampling settings, as a logits processor for greedy decoding."""

import math
from dataclasses import dataclass
from typing import Any

from hf_quzo.errors import QuZOError


@dataclass(frozen=True)
class Decoding:
    """The fields are `chat`'s arguments."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        ranges = {
            "temperature": (0, math.inf, "0 or more"),
            "top_p": (0, 1, "from 0 to 1"),
            "top_k": (0, math.inf, "0 or more"),
            "min_p": (0, 1, "from 0 to 1"),
            "repetition_penalty": (1e-6, math.inf, "above 0"),
            "seed": (0, 2**63, "0 or more"),
        }
        for name, (low, high, allowed) in ranges.items():
            value = getattr(self, name)
            if value is not None and not (low <= value <= high and math.isfinite(value)):
                raise QuZOError(f"{name} must be {allowed}, not {value}.")

    def processors(self) -> Any:
        """For one conversation. They draw from a generator of their own, and the caller's is left alone."""
        import transformers as hf

        chain = hf.LogitsProcessorList()
        if self.repetition_penalty is not None:
            chain.append(hf.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        narrows = any(value is not None for value in (self.top_p, self.top_k, self.min_p))
        temperature = self.temperature
        if temperature is None and narrows:
            temperature = 1
        if not temperature:
            return chain
        chain.append(hf.TemperatureLogitsWarper(float(temperature)))
        if self.top_k:
            chain.append(hf.TopKLogitsWarper(self.top_k))
        if self.top_p is not None:
            chain.append(hf.TopPLogitsWarper(self.top_p))
        if self.min_p is not None:
            chain.append(hf.MinPLogitsWarper(self.min_p))
        chain.append(_GumbelNoise(self.seed))
        return chain


class _GumbelNoise:
    """The largest of the noisy logits is a sample from their softmax."""

    def __init__(self, seed: int | None) -> None:
        import torch

        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if seed is None else seed)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        waits = scores.new_empty(scores.shape, device="cpu").exponential_(generator=self.generator)
        return scores - waits.clamp(min=1e-30).log().to(scores.device)
