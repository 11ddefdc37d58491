"""The part of `QuZOTrainer` that turns a batch into a `BatchLoss`, and what a subclass can tell it of its own loss."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from hf_quzo.estimators.base import BatchLoss, Loss
from hf_quzo.training.losses import IGNORED, lm_partial_losses, lm_row_losses, lm_targets
from hf_quzo.training.saving import SavingTrainer


class LossTrainer(SavingTrainer):
    @property
    def _has_stock_loss(self) -> bool:
        own = getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
        return own and self.compute_loss_func is None and self.label_smoother is None

    def _loss_terms(self, inputs: dict[str, Any]) -> int | None:
        """For a subclass whose loss is a mean over something other than the scored tokens: how many there are."""
        return None

    def _scored_positions(self, inputs: dict[str, Any]) -> Tensor | None:
        """The (batch, tokens) mask of the positions whose output enters the loss, if it is known without a pass."""
        targets = lm_targets(self.model, inputs) if self._has_stock_loss else None
        return None if targets is None else targets != IGNORED

    def _loss_on(self, model: nn.Module, inputs: dict[str, Any], count: Any, shards: int) -> BatchLoss:
        """One of a step's `shards` micro-batches, as a function that gives its part of the loss at every call."""
        scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if scaled is None:
            scaled = (self.model_accepts_loss_kwargs and count is not None) or self.compute_loss_func is not None
        divisor = self.args.world_size * (1 if scaled else shards)

        targets = lm_targets(model, inputs) if self._has_stock_loss else None
        if targets is not None:
            divisor = 1 if scaled and self.args.average_tokens_across_devices else divisor

            def by_row() -> Tensor:
                return lm_row_losses(model, inputs, targets, count if scaled else None) / divisor

            parts = lm_partial_losses(model, inputs, targets, count if scaled else None)
            return BatchLoss(lambda: by_row().sum(), targets != IGNORED, by_row, parts=_divided(parts, divisor))

        def loss() -> Tensor:
            # Dropout is off, but a loss may sample. Each call then draws the same numbers.
            with torch.random.fork_rng(devices=[self.args.device] if self.args.device.type == "cuda" else []):
                torch.default_generator.manual_seed(hash((self.args.seed, self.state.global_step)) % 2**63)
                result = self.compute_loss(model, dict(inputs), num_items_in_batch=count)
            return torch.as_tensor(result).float().mean() / divisor

        rows = self._row_losses(model, inputs)
        divided_rows = None if rows is None else lambda: rows() / divisor
        parts = _divided(self._partial_losses(model, inputs, count), divisor)
        return BatchLoss(loss, self._scored_positions(inputs), divided_rows, parts=parts)

    def _partial_losses(self, model: nn.Module, inputs: dict[str, Any], count: Any) -> list[Loss]:
        """For a subclass that can give what its `compute_loss` does as a sum, with a pass for each group of rows."""
        return []

    def _row_losses(self, model: nn.Module, inputs: dict[str, Any]) -> Loss | None:
        """For a subclass that can give what its `compute_loss` does in parts, one for each row."""
        return None


def _divided(losses: list[Loss], divisor: int) -> list[Loss]:
    return [functools.partial(lambda loss: loss() / divisor, loss) for loss in losses]
