"""The integer product on a GPU's int8 tensor cores, in Triton, which comes with CUDA builds of torch."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_quzo.quant.grids import Grid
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


@triton.jit
def _plane(  # type: ignore[no-untyped-def]  # noqa: ANN202
    blocks, places, start: tl.constexpr, bits: tl.constexpr, run: tl.constexpr  # noqa: ANN001
):  # fmt: skip
    """Some bits of the codes at `places`, in the blocks that start at `blocks`. See `block_formats.Plane`."""
    stored = tl.load(blocks[None, :] + (start + places // (run * 8 // bits) * run + places % run)[:, None])
    offsets = places // run % (8 // bits) * bits
    return (stored.to(tl.int32) >> offsets[:, None]) & ((1 << bits) - 1)


@triton.jit
def _block_kernel(  # type: ignore[no-untyped-def]
    x, x_scale, codes, scale, shift, table, y, m, n, k,  # noqa: ANN001
    weights: tl.constexpr, size: tl.constexpr, group: tl.constexpr, shifted: tl.constexpr,
    low_start: tl.constexpr, low_bits: tl.constexpr, low_run: tl.constexpr,
    high_start: tl.constexpr, high_bits: tl.constexpr, high_run: tl.constexpr,
    block: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """Likewise for GGUF's blocks, of `weights` in `size` bytes. A code's bits lie in one or two planes."""
    rows = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    features = tl.program_id(1).to(tl.int64) * tile + tl.arange(0, tile)
    row = tl.minimum(rows, m - 1)
    feature = tl.minimum(features, n - 1)
    within = tl.arange(0, block)
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, block):
        step = tl.load(x_scale + row * (k // block) + start // block)
        blocks = codes + (feature * (k // weights) + start // weights) * size
        stored = _plane(blocks, start % weights + within, low_start, low_bits, low_run)
        if high_bits > 0:
            stored |= _plane(blocks, start % weights + within, high_start, high_bits, high_run) << low_bits
        levels = tl.load(table + stored)
        # Tensor cores sum no fewer than 32 bytes, so a group of 16 is multiplied with the other half set to 0.
        for part in tl.static_range(block // group):
            values = tl.load(x + row[:, None] * k + start + within[None, :], (within // group == part)[None, :], 0)
            groups = feature * (k // group) + start // group + part
            products = tl.dot(values, levels, out_dtype=tl.int32).to(tl.float32)
            total += products * step[:, None] * tl.load(scale + groups)[None, :]
            if shifted:
                total -= (tl.sum(values.to(tl.float32), 1) * step)[:, None] * tl.load(shift + groups)[None, :]
    tl.store(y + rows[:, None] * n + features[None, :], total, (rows < m)[:, None] & (features < n)[None, :])


def product(x: Tensor, codes: Matrix) -> Tensor:
    """Q(x)·Wᵀ in fp32."""
    m, k = x.shape
    n = codes.shape[0]
    y = torch.empty(m, n, dtype=torch.float32, device=x.device)
    if not m:
        return y
    levels, steps = activation_levels(x)
    kernel, stored, layout = _of_blocks(codes) if codes.grid.gguf_type else _of_groups(codes)
    tensors = (tensor.contiguous() for tensor in (levels.to(torch.int8), steps, *stored))
    launch = kernel[triton.cdiv(m, TILE), triton.cdiv(n, TILE)]
    with torch.cuda.device(x.device if x.is_cuda else -1):
        launch(*tensors, y, m, n, k, *layout, BLOCK, TILE)
    return y


def _of_groups(codes: Any) -> tuple[Any, tuple[Tensor, ...], tuple[Any, ...]]:
    """The kernel, the tensors that it reads, and what it must know of their layout."""
    shift = codes.scale if codes.shift is None else codes.shift  # int8 has none, and never reads this
    return _kernel, (codes.data, codes.scale, shift), (codes.group_size, len(codes.data), codes.grid.bits)


def _of_blocks(codes: Any) -> tuple[Any, tuple[Tensor, ...], tuple[Any, ...]]:
    """The scales are few, so torch unpacks them."""
    scale, shift = codes.scale_and_shift(slice(None))
    stored = (codes.data, scale, scale if shift is None else shift, _levels(codes.grid, codes.data.device))
    low, high = (*codes.format.planes, (0, 0, 0))[:2]
    layout = (codes.format.weights, codes.format.size, codes.group_size, shift is not None, *low[:3], *high[:3])
    return _block_kernel, stored, layout


@functools.cache
def _levels(grid: Grid, device: torch.device) -> Tensor:
    """What each stored code stands for."""
    return grid.decode(torch.arange(2**grid.bits).to(torch.uint8)).to(device, torch.int8)
