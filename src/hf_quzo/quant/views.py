"""A quantized layer's `weight`."""

from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.read_only import ReadOnly


class _BlocksView(ReadOnly, Tensor):  # type: ignore[misc]
    def rebuilt(self) -> Tensor:
        return read_only_view(self.codes, self.dtype)


def read_only_view(codes: Any, dtype: torch.dtype) -> Tensor:
    """For quanto's layouts, one of its own tensors."""
    if codes.grid.name in GRIDS:
        from hf_quzo.quant.quanto_bridge import quanto_view  # slow to import

        return quanto_view(codes)
    view: Any = Tensor._make_wrapper_subclass(_BlocksView, codes.shape, dtype=dtype, device=codes.data.device)
    view.codes = codes
    return view
