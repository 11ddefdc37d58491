"""The integer product on a GPU's int8 tensor cores, in Triton, which comes with CUDA builds of torch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_quzo.quant.kernels.activations import BLOCK, activation_levels
from hf_quzo.quant.matrix import Matrix

TILE = 64


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    x, x_scale, codes, scale, shift, y, m, n, k, group, packed_rows,  # noqa: ANN001
    bits: tl.constexpr, block: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the codes where they lie, in quanto's layout. Sums within a block of activations are exact integers."""
    rows = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    features = tl.program_id(1).to(tl.int64) * tile + tl.arange(0, tile)
    row = tl.minimum(rows, m - 1)
    feature = tl.minimum(features, n - 1)
    within = tl.arange(0, block)
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, block):
        values = tl.load(x + row[:, None] * k + start + within[None, :])
        step = tl.load(x_scale + row * (k // block) + start // block)
        groups = feature * (k // group) + start // group
        weights = tl.load(codes + (groups % packed_rows)[None, :] * group + start % group + within[:, None])
        if bits < 8:
            planes = (groups // packed_rows * bits).to(tl.int32)
            weights = ((weights.to(tl.int32) >> planes[None, :]) & ((1 << bits) - 1)).to(tl.int8)
            sums = tl.sum(values.to(tl.float32), 1) * step
            total -= sums[:, None] * tl.load(shift + groups).to(tl.float32)[None, :]
        products = tl.dot(values, weights, out_dtype=tl.int32).to(tl.float32)
        total += products * step[:, None] * tl.load(scale + groups).to(tl.float32)[None, :]
    tl.store(y + rows[:, None] * n + features[None, :], total, (rows < m)[:, None] & (features < n)[None, :])


def product(x: Tensor, codes: Matrix) -> Tensor:
    """Q(x)·Wᵀ in fp32, for codes in one of quanto's layouts."""
    m, k = x.shape
    n = codes.shape[0]
    y = torch.empty(m, n, dtype=torch.float32, device=x.device)
    if not m:
        return y
    levels, steps = activation_levels(x)
    shift = codes.scale if codes.shift is None else codes.shift  # int8 has none, and never reads this
    tensors: tuple[Any, ...] = (levels.to(torch.int8), steps, codes.data, codes.scale, shift)
    sizes = (m, n, k, codes.group_size, len(codes.data), codes.grid.bits, BLOCK, TILE)
    launch: Any = _kernel[triton.cdiv(m, TILE), triton.cdiv(n, TILE)]
    with torch.cuda.device(x.device if x.is_cuda else -1):
        launch(*(tensor.contiguous() for tensor in tensors), y, *sizes)
    return y
