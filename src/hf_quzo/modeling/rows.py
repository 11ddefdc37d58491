"""Scored tokens, row by row."""

import torch
from torch import Tensor


def row_sums(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """For each of `count` rows, the sum of those `values` that `rows` assigns to it."""
    # Summed along a dense table, because index_add's order, and so its rounding, varies on a GPU.
    own = rows.to(values.device) == torch.arange(count, device=values.device)[:, None]
    return values.where(own, 0).sum(1)


def up_to_last(scored: Tensor) -> Tensor:
    """Each row's tokens up to its last scored one, which leaves out the padding after it."""
    return scored.flip(1).cumsum(1).flip(1).bool()
