"""From float weights to codes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant.grids import Grid, grid_named
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.layouts.base import SMALLEST_SCALE
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.solves import for_solving

RANGES = (1.0, 0.94, 0.88)  # the parts of a group's range that its grid is tried on
DAMPING = 0.1  # of the inputs' mean square. A sample has fewer tokens than some layers have inputs.
COLUMNS_AT_ONCE = 64
WIDEST_FIT = 2048  # rows and columns that are fitted together. Time and memory go with its square.


def stored_grid(name: str) -> Grid:
    """Any grid that a saved layer can have."""
    return BLOCK_GRIDS.get(name) or grid_named(name)


def empty_codes(grid: Grid, shape: tuple[int, int], dtype: torch.dtype, device: torch.device | str) -> Layout:
    return (Blocks if grid.gguf_type else Codes).empty(grid, shape, dtype, device)


def fit_codes(weight: Tensor, grid: Grid, inputs: Tensor | None = None) -> Layout:
    """On one of quanto's grids, or Q8_0 or Q4_1. Given some of the layer's `inputs`, Q4_1's errors cancel on them."""
    if inputs is None and not (weight.is_cpu or weight.is_meta):  # other devices round quotients and sums differently
        made: Any = fit_codes(weight.cpu(), grid)
        return replace(
            made, **{name: part.to(weight.device) for name, part in vars(made).items() if torch.is_tensor(part)}
        )
    if not grid.gguf_type:
        return Codes.from_float(weight, grid)
    codes = Blocks.empty(grid, (weight.shape[0], weight.shape[1]), None, weight.device)
    if inputs is not None and (count := math.ceil(weight.shape[1] / WIDEST_FIT)) > 1:
        width = codes.group_size * math.ceil(weight.shape[1] / codes.group_size / count)
        parts = zip(weight.split(width, 1), inputs.split(width, 1), strict=True)
        return replace(codes, data=torch.cat([fit_codes(part, grid, own).data for part, own in parts], 1))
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
        _compensate(codes, weight, inputs)
    return codes


def _searched_scales(values: Tensor, grid: Grid, importance: Tensor | float) -> tuple[Tensor, Tensor]:
    """For each group, the scale d that least errs in Σ importance·(d·(code − z) − value)², and the shift d·z.

    The zero point z is a whole number, which is all that compressed-tensors can hold.
    """
    importance = importance.view_as(values) if isinstance(importance, Tensor) else importance
    low, high = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
    widest = ((high - low) / grid.high).clamp(min=SMALLEST_SCALE)
    zero, scales, fits = (-low / widest).round(), [], []
    for part in RANGES:
        levels = (values / (part * widest)).round_().clamp_(-zero, grid.high - zero)
        weighted = levels * importance
        agreement, size = (weighted * values).sum(1, keepdim=True), (weighted * levels).sum(1, keepdim=True)
        scales.append((agreement / size).where(size > 0, widest))
        fits.append(agreement * scales[-1])  # the error is Σ importance·value² less this
    scale = torch.cat(scales, 1).gather(1, torch.cat(fits, 1).argmax(1, keepdim=True)).half().float()
    return scale, scale * zero


def _compensate(codes: Blocks, weight: Tensor, inputs: Tensor) -> None:
    """GPTQ: round the columns in turn, the most used first, each making up for the errors of those before it.

    Going from the last column to the first, that takes one Cholesky factor of XᵀX and no inverse.
    """
    order = torch.linalg.vector_norm(inputs, dim=0).argsort(stable=True)
    spread = _unit_factor(inputs[:, order])
    for rows in codes.tiles(WIDEST_FIT * codes.shape[1]):
        _round_in_order(codes, rows, weight, order, spread)


def _round_in_order(codes: Blocks, rows: slice, weight: Tensor, order: Tensor, spread: Tensor) -> None:
    scale, shift = (
        torch.as_tensor(part).view(rows.stop - rows.start, -1).T.contiguous() for part in codes.scale_and_shift(rows)
    )
    errors = weight[rows].T[order].float()  # a column is whole until it is rounded
    groups = (order // codes.group_size).tolist()
    levels = torch.empty_like(errors, dtype=torch.uint8)
    for start in reversed(range(0, len(errors), COLUMNS_AT_ONCE)):
        stop = min(start + COLUMNS_AT_ONCE, len(errors))
        aims = errors[start:stop].addmm(spread[stop:, start:stop].T, errors[stop:])
        for index in reversed(range(start, stop)):
            error, group = errors[index], groups[index]
            aim = aims[index - start].addmv_(errors[index + 1 : stop].T, spread[index + 1 : stop, index])
            levels[index] = aim.add_(shift[group]).div_(scale[group]).round_().clamp_(0, codes.grid.high)
            error.add_(shift[group]).addcmul_(aim, scale[group], value=-1)
    codes.write(rows, levels[order.argsort()].T.reshape(-1, codes.group_size))


def _unit_factor(inputs: Tensor) -> Tensor:
    """L in the damped XᵀX = L·D·Lᵀ, where L's diagonal is 1."""
    gram = for_solving(inputs.T @ inputs)
    gram.diagonal().add_(DAMPING * gram.diagonal().mean() + 1e-20)
    factor = torch.linalg.cholesky(gram).to(inputs)
    return factor.div_(factor.diagonal().clone())
