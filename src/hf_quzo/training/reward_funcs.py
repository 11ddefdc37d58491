"""A batch's rewards as a tensor, with their sum and their means."""

import math
from typing import Any

import torch
from torch import Tensor

from hf_quzo.tasks.reward_calls import RewardCalls, RewardFunc, Rows

__all__ = ["RewardFunc", "RewardFuncs"]


class RewardFuncs(RewardCalls):
    def score(self, rows: Rows, texts: list[str], **extras: Any) -> Tensor:
        """What `call` gives, as (rows, functions)."""
        return torch.tensor(self.call(rows, texts, **extras), dtype=torch.float32).T

    def total(self, scores: Tensor) -> Tensor:
        """The weighted sum of those that apply, which is NaN where none does."""
        weights = torch.tensor(self.weights, dtype=torch.float32)
        return (scores.nan_to_num() @ weights).masked_fill(scores.isnan().all(1), math.nan)

    def means(self, scores: Tensor) -> dict[str, float]:
        """Under TRL's names."""
        means = {"reward": float(self.total(scores).nanmean())}
        for name, mean in zip(self.names, scores.nanmean(0).tolist(), strict=True):
            means[f"rewards/{name}/mean"] = mean
        return means
