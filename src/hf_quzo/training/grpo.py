"""GRPO's loss, for completions that the present model has just sampled.

    loss = Σ w · (−A·log p + β·KL)          over the completions' tokens, with A a completion's advantage in its group

Each sample serves one step, so the importance ratio is 1 and clipping never binds. The loss types differ only in w.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.modeling.log_probs import chunked_log_probs, hidden_and_head
from hf_quzo.modeling.rows import row_sums
from hf_quzo.training.reference import Reference
from hf_quzo.training.sampling import padded

Completed = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt's tokens, and a completion's
LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo")
SMALLEST_SPREAD = 1e-4


@dataclass(frozen=True)
class GRPOSettings:
    """Under TRL's names, with the values that hold where a config has no such field or leaves it unset."""

    num_generations: int = 4
    max_completion_length: int = 256
    temperature: float = 1.0
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    loss_type: str = "dapo"
    scale_rewards: str = "group"
    mask_truncated_completions: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.beta < math.inf:
            raise QuZOError(f"beta must be 0 or more, not {self.beta}.")
        for name, allowed in {"loss_type": LOSS_TYPES, "scale_rewards": ("group", "batch", "none")}.items():
            if getattr(self, name) not in allowed:
                raise QuZOError(f"{name}={getattr(self, name)!r} is not supported. Choose {', '.join(allowed)}.")

    @classmethod
    def of(cls, args: Any) -> "GRPOSettings":
        given = {option.name: getattr(args, option.name, None) for option in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})


def advantages_of(groups: Tensor, whole_step: Tensor, settings: GRPOSettings) -> Tensor:
    """By how much each reward beats its group's mean. A completion without a reward gets 0.

    Args:
        groups: The rewards, as (prompts, completions).
        whole_step: All of the step's rewards.
        settings: They say what the differences are divided by.
    """
    advantages = groups.double() - groups.double().nanmean(1, keepdim=True)
    if settings.scale_rewards == "group":
        advantages /= spread(groups)[:, None] + SMALLEST_SPREAD
    elif settings.scale_rewards == "batch":
        advantages /= spread(whole_step.flatten()) + SMALLEST_SPREAD
    return advantages.nan_to_num()


def spread(rewards: Tensor) -> Tensor:
    """The standard deviation along the last dimension, without the NaNs."""
    squares = (rewards.double() - rewards.double().nanmean(-1, keepdim=True)).square()
    count = (~rewards.isnan()).sum(-1)
    return (squares.nansum(-1) / (count - 1).clamp(min=1)).sqrt()


def token_weights(lengths: Tensor, usual_tokens: float, settings: GRPOSettings) -> Tensor:
    """w for each completion of a micro-batch.

    Args:
        lengths: Their tokens, or 0 for one that is masked.
        usual_tokens: The mean number of tokens in the step's micro-batches.
        settings: They name the loss type.
    """
    count = len(lengths)
    match settings.loss_type:
        case "grpo" | "sapo":
            divisor = count * lengths
        case "bnpo":
            divisor = lengths.sum()
        case "dr_grpo":
            divisor = torch.tensor(count * settings.max_completion_length)
        case "luspo":
            divisor = torch.tensor(count)
        case _:
            divisor = torch.tensor(usual_tokens)
    return (lengths > 0) / divisor.clamp(min=1)


class PolicyLoss:
    """The loss of one micro-batch, less its value at the first call: only its slope says anything of the model.

    Args:
        model: The one that sampled.
        samples: The completions, each with its prompt.
        advantages: A, for each.
        weights: w, for each.
        settings: They give β and the temperature.
        reference: What the KL penalty is measured from. It is needed where β is above 0.
        note_kl: Is told the mean KL divergence a token, whenever the penalty is computed.
    """

    def __init__(
        self,
        model: Any,
        samples: list[Completed],
        advantages: Tensor,
        weights: Tensor,
        settings: GRPOSettings,
        reference: Reference | None,
        note_kl: Callable[[float], None],
    ) -> None:
        self.model = model
        self.settings = settings
        self._note_kl = note_kl
        self._first_value: Tensor | None = None
        terms: dict[Completed, Tensor] = defaultdict(lambda: torch.zeros(2))  # a repeated completion is run once
        for sample, advantage, weight in zip(samples, advantages.tolist(), weights.tolist(), strict=True):
            if weight and (advantage or settings.beta):
                terms[sample] += torch.tensor([weight * advantage, weight])
        if not terms:  # one row of no weight still makes a batch
            terms[samples[0]] = torch.zeros(2)
        self._lay_out(list(terms))
        self._pushes, self._weights = torch.stack(list(terms.values())).to(model.device)[self._rows].T
        self._reference_log_probs = None
        if reference is not None:
            with torch.no_grad(), reference.restored():
                self._reference_log_probs = self._log_probs()

    def _lay_out(self, samples: list[Completed]) -> None:
        device = self.model.device
        self._inputs = padded([[*prompt, *completion[:-1]] for prompt, completion in samples], device)
        self._scored = torch.zeros_like(self._inputs["input_ids"], dtype=torch.bool)
        for row, (prompt, completion) in enumerate(samples):
            self._scored[row, len(prompt) - 1 : len(prompt) - 1 + len(completion)] = True
        self._rows, self._positions = self._scored.nonzero().T
        self._targets = torch.tensor([token for _, completion in samples for token in completion], device=device)

    def as_batch_loss(self) -> BatchLoss:
        return BatchLoss(lambda: self._by_row().sum(), self._scored, self._by_row)

    def _log_probs(self) -> Tensor:
        """At the temperature of the sampling: a linear head's logits scale with its input."""
        hidden, head = hidden_and_head(self.model, self._inputs, self._rows, self._positions)
        log_probs, _ = chunked_log_probs(self.model, hidden / self.settings.temperature, head, self._targets)
        return log_probs.to(self._rows.device)

    def _by_row(self) -> Tensor:
        log_probs = self._log_probs()
        losses = -self._pushes * log_probs
        if self._reference_log_probs is not None:
            losses = losses + self.settings.beta * self._weights * self._penalty(self._reference_log_probs - log_probs)
        totals = row_sums(losses, self._rows, len(self._scored))
        if self._first_value is None:
            self._first_value = totals.detach()
        return totals - self._first_value

    def _penalty(self, log_ratio: Tensor) -> Tensor:
        """The KL divergence as TRL estimates it. Corrected for the sampling, its gradient is that of half a square."""
        kl = log_ratio.exp() - log_ratio - 1
        self._note_kl(float((kl.detach() * self._weights).sum() / self._weights.sum().clamp(min=1e-30)))
        return log_ratio.square() / 2 if self.settings.use_bias_correction_kl else kl
