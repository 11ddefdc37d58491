"""x·Wᵀ from the codes, with float or int8 activations, by the fastest route that is right on this machine."""

import functools
import importlib.util
import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from hf_quzo.quant import cpu_kernel
from hf_quzo.quant.grids import Grid
from hf_quzo.quant.layouts.base import Layout
from hf_quzo.quant.randomness import Stream

logger = logging.getLogger(__name__)

BLOCK = 32  # activations that share a scale; one scale for a whole token lets its outliers erase the rest
FLOAT_TILE = 2**20
Kernel = Callable[[Tensor, Layout, Tensor | None], Tensor]
# Applied to each tile of dequantized rows before it is used.
TileEdit = Callable[[slice, Tensor], None]


def compute_dtype(x: Tensor) -> torch.dtype:
    """Most CPUs multiply half precision several times slower than fp32."""
    return torch.float32 if x.device.type == "cpu" else x.dtype


def takes_int8_activations(codes: Layout) -> bool:
    return codes.takes_int8_activations


def round_activations(x: Tensor) -> Tensor:
    """The values that the integer kernels see."""
    levels, steps = activation_levels(x)
    return levels.mul_(steps).view(x.shape)


def activation_levels(x: Tensor) -> tuple[Tensor, Tensor]:
    """One row for each block, and what a level is worth in it.

    A block's scale also covers the sum of each adjacent pair. That costs about a quarter of a bit, and it keeps the
    byte multiplication of x86 CPUs without VNNI from saturating.
    """
    blocks = x.float().reshape(-1, BLOCK)
    pairs = blocks[:, ::2] + blocks[:, 1::2]
    peak = blocks.abs().amax(1, keepdim=True).maximum(pairs.abs_().amax(1, keepdim=True))
    inverse = torch.full_like(peak, 127).div_(peak).where(peak > 1e-30, 0)
    return (blocks * inverse).round_(), peak / 127


def float_product(x: Tensor, codes: Layout, rows: Tensor | None = None, edit: TileEdit | None = None) -> Tensor:
    """Dequantizes one tile at a time. With `rows`, only those rows are computed and the others are zero."""
    inputs = (x if rows is None else x[rows]).to(compute_dtype(x))
    y = inputs.new_empty(len(inputs), codes.shape[0])
    for tile in codes.tiles(FLOAT_TILE if x.device.type == "cpu" else None):
        weight = codes.dequantize(tile)
        if edit is not None:
            edit(tile, weight)
        torch.mm(inputs, weight.to(inputs.dtype).T, out=y[:, tile])
    return y if rows is None else y.new_zeros(len(x), y.shape[1]).index_copy_(0, rows, y)


def transposed_product(y: Tensor, codes: Layout) -> Tensor:
    """y·W, one tile at a time. Tiles that meet only zeros are skipped, as most of a head's do for a few labels."""
    x, used = y.new_zeros(len(y), codes.shape[1]), y.any(0)
    for tile in codes.tiles(FLOAT_TILE if y.is_cpu else None):
        if used[tile].any():
            x.addmm_(y[:, tile], codes.dequantize(tile).to(y.dtype))
    return x


def int8_product(x: Tensor, codes: Layout, rows: Tensor | None = None) -> Tensor:
    return (codes.kernel or _rounded_float_product)(x, codes, rows)


def _rounded_float_product(x: Tensor, codes: Layout, rows: Tensor | None) -> Tensor:
    return float_product(round_activations(x).to(compute_dtype(x)), codes, rows)


def _candidates(device: torch.device) -> list[Kernel]:
    if device.type == "cpu":
        return [functools.partial(cpu_kernel.product, variant) for variant in cpu_kernel.variants()]
    return [_triton_product] if device.type == "cuda" and importlib.util.find_spec("triton") else []


def _triton_product(x: Tensor, codes: Layout, rows: Tensor | None) -> Tensor:
    from hf_quzo.quant import cuda_kernel

    if not len(x):
        return x.new_zeros(0, codes.shape[0])
    levels, steps = activation_levels(x)
    return cuda_kernel.product(levels.to(torch.int8).view(x.shape), steps, codes)


def _is_exact(kernel: Kernel, x: Tensor, codes: Layout) -> bool:
    try:
        return torch.allclose(kernel(x, codes, None), _rounded_float_product(x, codes, None), rtol=1e-4, atol=1e-2)
    except Exception as error:  # Triton compiles on first use, which can fail in many ways
        logger.warning("An integer kernel does not run here: %s", error)
        return False


@functools.cache
def integer_kernel(device: torch.device, grid: Grid) -> Kernel | None:
    """The fastest integer kernel that is exact here, or None when there is none or float arithmetic beats it."""
    from hf_quzo.quant.layouts.quanto import Codes  # which multiplies through this module

    if not (candidates := _candidates(device)):
        return None
    stream, side = Stream("kernel check", device=device), 512 if device.type == "cpu" else 4096
    weight, x = stream.normal((side, side)), stream.normal((side // 4 + 1, side))
    weight[0], weight[1], x[0], x[1] = 1, weight[1].sign(), 1, weight[1].sign()  # where byte products would saturate
    codes = Codes.from_float(weight, grid)
    exact = [kernel for kernel in candidates if _is_exact(kernel, x, codes)]
    if len(exact) < len(candidates):
        instead = "another one is used" if exact else "products stay in the model's float type"
        logger.warning("An integer kernel fails or gives wrong sums on this %s, so %s.", device.type, instead)
    if not exact:
        return None
    rival = x if device.type == "cpu" else x.bfloat16()
    best = min([*exact, float_product], key=lambda kernel: _best_seconds(kernel, rival, codes))
    return None if best is float_product else best


def _best_seconds(kernel: Kernel, x: Tensor, codes: Layout) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        kernel(x, codes, None)[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
