"""GRPO's loss, for completions that the present model has just sampled.

    loss = Σ w · (−A·log p + β·KL)          over the completions' tokens, with A a completion's advantage in its group

Each sample serves one step, so the importance ratio is 1 and clipping never binds. The loss types differ only in w.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.modeling.decoding import padded
from hf_quzo.modeling.log_probs import chunked_log_probs, hidden_and_head
from hf_quzo.modeling.rows import row_groups, row_sums
from hf_quzo.training.reference import Reference

Completed = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt's tokens, and a completion's
LOSS_TYPES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo")
SMALLEST_SPREAD = 1e-4


@dataclass(frozen=True)
class GRPOSettings:
    """Under TRL's names, with the values that hold where a config has no such field or leaves it unset."""

    num_generations: int = 4
    max_completion_length: int = 256
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    loss_type: str = "dapo"
    scale_rewards: str = "group"
    mask_truncated_completions: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.beta < math.inf:
            raise QuZOError(f"beta must be 0 or more, not {self.beta}.")
        if self.top_k < 0 or not 0 < self.top_p <= 1 or not 0 <= (self.min_p or 0) <= 1:
            raise QuZOError("top_k must be 0 or more, top_p above 0 and at most 1, and min_p from 0 to 1.")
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


@dataclass
class _Term:
    """One distinct completion. If it was sampled several times, it is run once with the sum of their weights."""

    prompt: tuple[int, ...]
    completion: tuple[int, ...]
    push: float = 0.0  # w·A
    weight: float = 0.0  # w
    reference: Tensor | None = None  # its tokens' log-probabilities in the untuned model

    @property
    def input_ids(self) -> list[int]:
        return [*self.prompt, *self.completion[:-1]]


def policy_loss(
    model: Any,
    samples: list[Completed],
    advantages: Tensor,
    weights: Tensor,
    settings: GRPOSettings,
    reference: Reference | None,
    note_kl: Callable[[float], None],
) -> BatchLoss:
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
    distinct = {sample: _Term(*sample) for sample in samples}
    for sample, advantage, weight in zip(samples, advantages.tolist(), weights.tolist(), strict=True):
        distinct[sample].push += weight * advantage
        distinct[sample].weight += weight
    terms = [term for term in distinct.values() if term.push or settings.beta * term.weight]
    terms = terms or [distinct[samples[0]]]  # one row of no weight still makes a batch
    groups = row_groups([term.input_ids for term in terms], model)
    parts = [_Pass(model, [terms[index] for index in group], settings, note_kl) for group in groups]
    if reference is not None:
        with reference.restored():
            for part in parts:
                part.record_reference()
    whole = _Pass(model, terms, settings, note_kl)
    prompts = len(samples) // settings.num_generations
    return BatchLoss(whole.loss, whole.scored, whole.by_row, parts=[part.loss for part in parts], rows=prompts)


class _Pass:
    """Completions that go through the model together."""

    def __init__(
        self, model: Any, terms: list[_Term], settings: GRPOSettings, note_kl: Callable[[float], None]
    ) -> None:
        self._model = model
        self._terms = terms
        self._settings = settings
        self._note_kl = note_kl
        self._first_value: Tensor | None = None
        self._inputs = padded([term.input_ids for term in terms], model.device)
        self.scored = self._inputs["attention_mask"].bool()
        for row, term in enumerate(terms):
            self.scored[row, : len(term.prompt) - 1] = False
        self._rows, self._positions = self.scored.nonzero().T
        self._targets = torch.tensor([token for term in terms for token in term.completion], device=model.device)
        self._pushes = torch.tensor([term.push for term in terms], device=model.device)[self._rows]
        self._weights = torch.tensor([term.weight for term in terms], device=model.device)[self._rows]

    @torch.no_grad()
    def record_reference(self) -> None:
        lengths = [len(term.completion) for term in self._terms]
        for term, log_probs in zip(self._terms, self._log_probs().split(lengths), strict=True):
            term.reference = log_probs

    def loss(self) -> Tensor:
        return self.by_row().sum()

    def by_row(self) -> Tensor:
        log_probs = self._log_probs()
        losses = -self._pushes * log_probs
        if references := [term.reference for term in self._terms if term.reference is not None]:
            losses = losses + self._settings.beta * self._weights * self._penalty(torch.cat(references) - log_probs)
        totals = row_sums(losses, self._rows, len(self._terms))
        if self._first_value is None:
            self._first_value = totals.detach()
        return totals - self._first_value

    def _log_probs(self) -> Tensor:
        """At the temperature of the sampling: a linear head's logits scale with its input."""
        hidden, head = hidden_and_head(self._model, self._inputs, self._rows, self._positions)
        log_probs, _ = chunked_log_probs(self._model, hidden / self._settings.temperature, head, self._targets)
        return log_probs.to(self._rows.device)

    def _penalty(self, log_ratio: Tensor) -> Tensor:
        """The KL divergence as TRL estimates it. Corrected for the sampling, its gradient is that of half a square."""
        kl = log_ratio.exp() - log_ratio - 1
        self._note_kl(float((kl.detach() * self._weights).sum() / self._weights.sum().clamp(min=1e-30)))
        return log_ratio.square() / 2 if self._settings.use_bias_correction_kl else kl
