"""Finds the fastest integer kernel that is right on this machine, by trying each on a test matrix."""

import functools
import importlib.util
import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from hf_quzo.quant.grids import Grid
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.kernels.activations import round_activations
from hf_quzo.quant.matrix import Matrix
from hf_quzo.quant.randomness import Stream

logger = logging.getLogger(__name__)

Kernel = Callable[..., Tensor]  # of the inputs, the codes and the rows, as `cpu.product` after its variant


@functools.cache
def integer_kernel(
    device: torch.device, grid: Grid, quantize: Callable[[Tensor, Grid], Matrix], float_product: Kernel
) -> Kernel | None:
    """None when no kernel is exact, or when `float_product` beats them all. `quantize` makes the test matrix."""
    candidates = _candidates(device)
    if not candidates:
        return None
    weight, x = _test_case(device)
    codes = quantize(weight, grid)
    expected = float_product(round_activations(x), codes, None)
    exact = [kernel for kernel in candidates if _is_exact(kernel, x, codes, expected)]
    if len(exact) < len(candidates):
        instead = "another one is used" if exact else "products stay in the model's float type"
        logger.warning("An integer kernel fails or gives wrong sums on this %s, so %s.", device.type, instead)
    if not exact:
        return None
    if device.type != "cpu":
        x = x.bfloat16()
    best = min([*exact, float_product], key=lambda kernel: best_seconds(kernel, x, codes))
    return None if best is float_product else best


def _candidates(device: torch.device) -> list[Kernel]:
    if device.type == "cpu":
        return [functools.partial(cpu.product, variant) for variant in cpu.variants()]
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return [_triton_product]
    return []


def _triton_product(x: Tensor, codes: Matrix, rows: Tensor | None) -> Tensor:
    from hf_quzo.quant.kernels import cuda  # which needs Triton

    return cuda.product(x, codes)


def _test_case(device: torch.device) -> tuple[Tensor, Tensor]:
    """A weight and an input, whose first two rows are where byte products would saturate."""
    stream = Stream("kernel check", device=device)
    side = 512 if device.type == "cpu" else 4096
    weight = stream.normal((side, side))
    x = stream.normal((side // 4 + 1, side))
    weight[0] = 1
    weight[1] = weight[1].sign()
    x[:2] = weight[:2]
    return weight, x


def _is_exact(kernel: Kernel, x: Tensor, codes: Matrix, expected: Tensor) -> bool:
    try:
        return torch.allclose(kernel(x, codes, None), expected, rtol=1e-4, atol=1e-2)
    except Exception as error:  # Triton compiles on first use, which can fail in many ways
        logger.warning("An integer kernel does not run here: %s", error)
        return False


def best_seconds(kernel: Kernel, x: Tensor, codes: Matrix) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        kernel(x, codes, None)[0, 0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)
