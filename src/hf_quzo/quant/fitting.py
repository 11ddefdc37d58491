"""From float weights to codes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant.compensation import DAMPING, column_spans, round_compensated, rounded
from hf_quzo.quant.grids import Grid, grid_named
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.layouts.base import SMALLEST_SCALE
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.randomness import Stream

RANGES = (1.0, 0.94, 0.88)  # the parts of a group's range that its grid is tried on


def stored_grid(name: str) -> Grid:
    """Any grid that a saved layer can have."""
    return BLOCK_GRIDS.get(name) or grid_named(name)


def empty_codes(grid: Grid, shape: tuple[int, int], dtype: torch.dtype, device: torch.device | str) -> Layout:
    return (Blocks if grid.gguf_type else Codes).empty(grid, shape, dtype, device)


def fit_codes(weight: Tensor, grid: Grid, inputs: Tensor | None = None) -> Layout:
    """On one of quanto's grids, or Q8_0 or Q4_1. Given some of the layer's `inputs`, Q4_1's errors cancel on them."""
    if inputs is None and not (weight.is_cpu or weight.is_meta):  # other devices round quotients and sums differently
        made: Any = fit_codes(weight.cpu(), grid)
        moved = {name: part.to(weight.device) for name, part in vars(made).items() if torch.is_tensor(part)}
        return replace(made, **moved)
    if not grid.gguf_type:
        return Codes.from_float(weight, grid)
    codes = Blocks.empty(grid, (weight.shape[0], weight.shape[1]), None, weight.device)
    spans = column_spans(codes)
    if inputs is not None and len(spans) > 1:
        parts = [fit_codes(weight[:, span], grid, inputs[:, span]).data for span in spans]
        return replace(codes, data=torch.cat(parts, 1))
    energy = None if inputs is None else inputs.square().mean(0)
    for rows in codes.tiles():
        values = weight[rows].float().reshape(-1, codes.group_size)
        if not values.sum().isfinite():
            raise QuZOError("A weight matrix holds NaN or infinity and cannot be quantized. Check the checkpoint.")
        if grid.low:
            codes.set_scales(rows, (values.abs().amax(1, keepdim=True) / grid.high).clamp(min=2**-24), None)
        else:
            importance = 1.0 if energy is None else (energy + DAMPING * energy.mean()).repeat(rows.stop - rows.start)
            codes.set_scales(rows, *_searched_scales(values, grid, importance))
        codes.write(rows, codes.to_levels(rows, values).round_().clamp_(grid.low, grid.high))
    if inputs is not None:
        round_compensated(codes, weight, inputs)
    return codes


def requantize(codes: Layout, weight: Tensor, inputs: Tensor | None, stream: Stream) -> None:
    """Store a `weight` that is near the present one. Given some of the layer's `inputs`, errors cancel on them.

    A change of less than half a step would be lost by rounding to nearest, so it is rounded at random, without bias.
    """
    change = 0.0
    step = 0.0
    for rows in codes.tiles():
        change += float((weight[rows] - codes.dequantize(rows)).square().sum())
        step += float(codes.scale_and_shift(rows)[0].float().square().sum()) * codes.group_size * codes.grid.spacing**2
    if not change:
        return
    dither = stream if change < step / 4 else None
    if dither is None and codes.grid.name == "Q4_1":  # nearly every code moves, so the scales may as well be new
        codes.data.copy_(fit_codes(weight, codes.grid, inputs).data)
        return
    for rows in codes.tiles():
        values = weight[rows].reshape(-1, codes.group_size)
        codes.widen(rows, values)
        if inputs is None:
            codes.write(rows, rounded(codes.grid, codes.to_levels(rows, values), dither))
    if inputs is not None:
        round_compensated(codes, weight, inputs, dither)


def _searched_scales(values: Tensor, grid: Grid, importance: Tensor | float) -> tuple[Tensor, Tensor]:
    """For each group, the scale d that least errs in Σ importance·(d·(code − z) − value)², and the shift d·z.

    The zero point z is a whole number, which is all that compressed-tensors can hold.
    """
    importance = importance.view_as(values) if isinstance(importance, Tensor) else importance
    low = values.amin(1, keepdim=True).clamp(max=0)
    high = values.amax(1, keepdim=True).clamp(min=0)
    widest = ((high - low) / grid.high).clamp(min=SMALLEST_SCALE)
    zero = (-low / widest).round()
    scales = []
    fits = []
    for part in RANGES:
        levels = (values / (part * widest)).round_().clamp_(-zero, grid.high - zero)
        weighted = levels * importance
        agreement = (weighted * values).sum(1, keepdim=True)
        size = (weighted * levels).sum(1, keepdim=True)
        scales.append((agreement / size).where(size > 0, widest))
        fits.append(agreement * scales[-1])  # the error is Σ importance·value² less this
    best = torch.cat(fits, 1).argmax(1, keepdim=True)
    scale = torch.cat(scales, 1).gather(1, best).half().float()
    return scale, scale * zero
