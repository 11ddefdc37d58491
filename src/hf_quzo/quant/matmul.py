"""x·Wᵀ from the codes, with float or int8 activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.kernels.activations import BLOCK, activation_levels, round_activations
from hf_quzo.quant.matrix import Factors, Matrix

__all__ = [
    "BLOCK",
    "activation_levels",
    "add_low_rank",
    "compute_dtype",
    "float_product",
    "int8_product",
    "round_activations",
    "transposed_product",
]

FLOAT_TILE = 2**20
# Applied to each tile of dequantized rows before it is used.
TileEdit = Callable[[slice, Tensor], None]


def compute_dtype(x: Tensor) -> torch.dtype:
    """Most CPUs multiply half precision several times slower than fp32."""
    return torch.float32 if x.is_cpu else x.dtype


def float_product(x: Tensor, codes: Matrix, rows: Tensor | None = None, edit: TileEdit | None = None) -> Tensor:
    """Dequantizes one tile at a time. With `rows`, only those rows are computed and the others are zero."""
    inputs = (x if rows is None else x[rows]).to(compute_dtype(x))
    y = inputs.new_empty(len(inputs), codes.shape[0])
    for tile in codes.tiles(FLOAT_TILE if x.is_cpu else None):
        weight = codes.dequantize(tile)
        if edit is not None:
            edit(tile, weight)
        torch.mm(inputs, weight.to(inputs.dtype).T, out=y[:, tile])
    return y if rows is None else y.new_zeros(len(x), y.shape[1]).index_copy_(0, rows, y)


def transposed_product(y: Tensor, codes: Any, int8_activations: bool = False, factors: Factors | None = None) -> Tensor:
    """y·W. With `int8_activations`, a CPU's integer kernel rounds both to 8 bits, which errs by a percent or two.

    In float it goes one tile at a time, and skips those that meet only zeros, as most of a head's do for a few labels.
    """
    if int8_activations and y.is_cpu and (kernel := codes.kernel) is not None:
        return kernel(y, codes, None, transposed=True, factors=factors).to(y.dtype)
    x = y.new_zeros(len(y), codes.shape[1])
    used = y.any(0)
    for tile in codes.tiles(FLOAT_TILE if y.is_cpu else None):
        if not y.is_cpu or used[tile].any():  # to ask a GPU would be to wait for it
            x.addmm_(y[:, tile], codes.dequantize(tile).to(y.dtype))
    return add_low_rank(y, x, factors and (factors[1].T, factors[0].T))


def int8_product(x: Tensor, codes: Any, rows: Tensor | None = None, factors: Factors | None = None) -> Tensor:
    """By the layout's `kernel`. Where it has none, float arithmetic gives the same sums."""
    if (kernel := codes.kernel) is None:
        y = float_product(round_activations(x).to(compute_dtype(x)), codes, rows)
    elif factors is not None and x.is_cpu:
        return kernel(x, codes, rows, factors=factors)
    else:
        y = kernel(x, codes, rows)
    return add_low_rank(x, y, factors)


def add_low_rank(x: Tensor, y: Tensor, factors: Factors | None) -> Tensor:
    """Adds to y what the factors make of x."""
    if factors is None:
        return y
    left, right = factors
    return y.addmm_(x.to(y.dtype) @ right.T.to(y.dtype), left.T.to(y.dtype))
