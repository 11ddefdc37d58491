"""The divergence from the untuned model on the anchors, which needs no copy of that model and none of its logits.

With h the state that the head reads and f(h) the log-probability of any one token, a linear head gives exactly

    KL(p₀ ‖ p) = f(h₀) + ∇f(h₀)·(h − h₀) − f(h)

so one vector and one number for each token stand for the whole of the untuned distribution.
"""

import random
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_quzo.estimators.base import BatchLoss, Step
from hf_quzo.modeling.decoding import padded
from hf_quzo.modeling.log_probs import chunked_log_probs, hidden_and_head
from hf_quzo.modeling.lower_states import LowerStates
from hf_quzo.modeling.rows import row_sums
from hf_quzo.training.anchors.near_misses import near_miss_prompts
from hf_quzo.training.anchors.ordinary import ordinary_prompts, with_replies
from hf_quzo.training.anchors.rows import Row
from hf_quzo.training.losses import measuring

ROWS_A_STEP = 8
INPUT_WEIGHT = 10.0  # the anchors' inputs all but make up the whitening, so a change is made where they have no weight
MOST_ROWS = 96  # ordinary ones. There are half as many near misses.


class _Batch:
    """Anchors that go through the model together, with what is recorded of each predicted token."""

    slopes: Tensor  # ∇f(h₀)
    offsets: Tensor  # f(h₀) − ∇f(h₀)·h₀

    def __init__(self, rows: list[Row], device: torch.device) -> None:
        self.inputs = padded([row.ids[:-1] for row in rows], device)
        self.scored = self.inputs["attention_mask"].bool()
        for index, row in enumerate(rows):
            self.scored[index, : row.start - 1] = False
        self.rows, self.positions = self.scored.nonzero().T
        self.targets = torch.tensor([token for row in rows for token in row.ids[row.start :]], device=device)

    @torch.enable_grad()
    def record(self, model: Any) -> None:
        """No parameter of `model` may ask for a gradient."""
        hidden, head = hidden_and_head(model, self.inputs, self.rows, self.positions)
        hidden = hidden.detach().requires_grad_()
        log_probs, _ = chunked_log_probs(model, hidden, head, self.targets)
        slopes = torch.autograd.grad(log_probs.sum(), hidden)[0].half()
        self.offsets = (log_probs - (slopes * hidden.float()).sum(1)).detach().cpu()
        self.slopes = slopes.cpu()

    def divergences(self, model: Any, weight: float) -> Tensor:
        """`weight` times the mean a token, in a part for each row."""
        hidden, head = hidden_and_head(model, self.inputs, self.rows, self.positions)
        log_probs, _ = chunked_log_probs(model, hidden, head, self.targets)
        tangents = self.offsets.to(hidden.device) + (self.slopes.to(hidden.device) * hidden.float()).sum(1)
        return row_sums(tangents - log_probs, self.rows, len(self.scored)) * (weight / len(log_probs))


class Anchors:
    """Rows on which a model should stay as it is now.

    Args:
        model: The untuned model.
        rows: The anchors, in the order in which the steps take them.
        lower_states: Where the steps will look for the frozen blocks' output.
    """

    def __init__(self, model: Any, rows: list[Row], lower_states: LowerStates | None = None) -> None:
        self.rows = rows
        self.batches = [_Batch(rows[at : at + ROWS_A_STEP], model.device) for at in range(0, len(rows), ROWS_A_STEP)]
        lower_states = lower_states or LowerStates(model)
        with measuring(model):
            for batch in self.batches:
                lower_states.expect(batch.inputs)
                with lower_states.recalling(batch.inputs):
                    batch.record(model)

    def loss(self, model: Any, step: Step, weight: float = 1.0) -> BatchLoss:
        """`weight` times the mean KL divergence a token, on the anchors whose turn it is in this shard of the step."""
        batch = self.batches[(step.index * step.num_shards + step.shard) % len(self.batches)]
        by_row = partial(batch.divergences, model, weight)
        return BatchLoss(lambda: by_row().sum(), batch.scored, by_row, INPUT_WEIGHT, inputs=batch.inputs)


def anchor_rows(model: Any, tokenizer: Any, examples: list[Row], seed: int, steps: int = 0) -> list[Row]:
    """The model's replies to ordinary prompts, and to the user's with their subject changed.

    Args:
        model: The untuned model.
        tokenizer: Its tokenizer, with a chat template.
        examples: Some of the training rows.
        seed: Of their order.
        steps: The length of the run, if it is known. A very short one needs fewer anchors.
    """
    count = min(MOST_ROWS, steps * ROWS_A_STEP) if steps > 0 else MOST_ROWS
    near_misses = near_miss_prompts(tokenizer, examples, count // 2)
    rows = with_replies(model, tokenizer, ordinary_prompts(tokenizer, count) + near_misses)
    random.Random(seed).shuffle(rows)
    return rows
