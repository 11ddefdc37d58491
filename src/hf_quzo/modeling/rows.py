"""From a value for each scored token to one for each row of the batch."""

import torch
from torch import Tensor


def row_sums(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Summed along a dense table, because index_add's order, and so its rounding, varies on a GPU."""
    own = rows.to(values.device) == torch.arange(count, device=values.device)[:, None]
    return values.where(own, 0).sum(1)
