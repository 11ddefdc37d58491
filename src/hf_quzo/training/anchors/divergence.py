"""The divergence from the untuned model on the anchors, which needs no copy of that model and none of its logits.

With h the state that the head reads and f(h) the log-probability of any one token, a linear head gives exactly

    KL(p₀ ‖ p) = f(h₀) + ∇f(h₀)·(h − h₀) − f(h)

so one vector and one number for each token stand for the whole of the untuned distribution.
"""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_quzo.estimators.base import BatchLoss, Step
from hf_quzo.modeling.log_probs import chunked_log_probs, hidden_and_head
from hf_quzo.modeling.rows import row_sums
from hf_quzo.training.anchors.near_misses import near_miss_prompts
from hf_quzo.training.anchors.ordinary import ordinary_prompts, with_replies
from hf_quzo.training.anchors.rows import Row
from hf_quzo.training.sampling import padded

ROWS_A_STEP = 8
ROWS_AT_ONCE = 16
INPUT_WEIGHT = 10.0  # the anchors' inputs all but make up the whitening, so a change is made where they have no weight
MOST_ROWS = 96  # ordinary ones. There are half as many near misses.


@dataclass
class Anchor:
    row: Row
    slopes: Tensor  # ∇f(h₀), for each predicted token
    offsets: Tensor  # f(h₀) − ∇f(h₀)·h₀


class _Batch:
    def __init__(self, rows: list[Row], device: torch.device) -> None:
        self.inputs = padded([row.ids[:-1] for row in rows], device)
        self.scored = self.inputs["attention_mask"].bool()
        for index, row in enumerate(rows):
            self.scored[index, : row.start - 1] = False
        self.rows, self.positions = self.scored.nonzero().T
        self.targets = torch.tensor([token for row in rows for token in row.ids[row.start :]], device=device)


class Anchors:
    """Rows on which a model should stay as it is now.

    Args:
        model: The untuned model.
        rows: The anchors, in the order in which the steps take them.
    """

    def __init__(self, model: Any, rows: list[Row]) -> None:
        self.anchors: list[Anchor] = []
        for first in range(0, len(rows), ROWS_AT_ONCE):
            self.anchors += _recorded(model.eval(), rows[first : first + ROWS_AT_ONCE])

    @classmethod
    def written_by(cls, model: Any, tokenizer: Any, examples: list[Row], seed: int, steps: int = 0) -> "Anchors":
        """The model's replies to ordinary prompts, and to the user's with their subject changed.

        Args:
            model: The untuned model.
            tokenizer: Its tokenizer, with a chat template.
            examples: Some of the training rows.
            seed: Of their order.
            steps: The length of the run, if it is known. A very short one needs fewer anchors.
        """
        count = min(MOST_ROWS, steps * ROWS_A_STEP) if steps > 0 else MOST_ROWS
        near_misses = near_miss_prompts(tokenizer, [Row(*row) for row in examples], count // 2)
        rows = with_replies(model, tokenizer, ordinary_prompts(tokenizer, count) + near_misses)
        random.Random(seed).shuffle(rows)
        return cls(model, rows)

    def loss(self, model: Any, step: Step, weight: float = 1.0) -> BatchLoss:
        """`weight` times the mean KL divergence a token, on the anchors whose turn it is in this shard of the step."""
        first = (step.index * step.num_shards + step.shard) * ROWS_A_STEP
        chosen = [self.anchors[(first + offset) % len(self.anchors)] for offset in range(ROWS_A_STEP)]
        batch = _Batch([anchor.row for anchor in chosen], model.device)
        slopes = torch.cat([anchor.slopes for anchor in chosen])
        offsets = torch.cat([anchor.offsets for anchor in chosen])

        def by_row() -> Tensor:
            hidden, head = hidden_and_head(model, batch.inputs, batch.rows, batch.positions)
            log_probs, _ = chunked_log_probs(model, hidden, head, batch.targets)
            tangents = offsets.to(hidden.device) + (slopes.to(hidden.device) * hidden.float()).sum(1)
            return row_sums(tangents - log_probs, batch.rows, len(chosen)) * (weight / len(log_probs))

        return BatchLoss(lambda: by_row().sum(), batch.scored, by_row, input_weight=INPUT_WEIGHT)


def _recorded(model: Any, rows: list[Row]) -> list[Anchor]:
    batch = _Batch(rows, model.device)
    with torch.no_grad():
        hidden, head = hidden_and_head(model, batch.inputs, batch.rows, batch.positions)
    with torch.enable_grad():
        log_probs, _ = chunked_log_probs(model, hidden.requires_grad_(), head, batch.targets)
        slopes = torch.autograd.grad(log_probs.sum(), hidden)[0].half()
    offsets = (log_probs - (slopes * hidden.float()).sum(1)).detach()
    counts = batch.rows.bincount().tolist()
    return list(map(Anchor, rows, slopes.cpu().split(counts), offsets.cpu().split(counts)))
