"""GPTQ: rounds a matrix's columns in turn, the most used first, each making up for the errors of those before it."""

import math

import torch
from torch import Tensor

from hf_quzo.quant.grids import Grid
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

DAMPING = 0.1  # of the inputs' mean square. A sample has fewer tokens than some layers have inputs.
COLUMNS_AT_ONCE = 64
WIDEST_FIT = 2048  # rows and columns that are fitted together. Time and memory go with its square.


def rounded(grid: Grid, levels: Tensor, dither: Stream | None) -> Tensor:
    """To the nearest level in range or, given `dither`, to one of the two nearest without bias."""
    nearest = grid.nearest(levels)
    if dither is not None:
        nearest = grid.round(nearest, levels - nearest, dither.uniform(levels.shape))
    return nearest.clamp_(grid.low, grid.high)


def column_spans(codes: Layout) -> list[slice]:
    """Runs of columns of about equal width, none much wider than `WIDEST_FIT`."""
    columns = codes.shape[1]
    unit = min(codes.group_size, 32)
    width = unit * math.ceil(columns / unit / math.ceil(columns / WIDEST_FIT))
    return [slice(start, min(start + width, columns)) for start in range(0, columns, width)]


def round_compensated(codes: Layout, weight: Tensor, inputs: Tensor, dither: Stream | None = None) -> None:
    """Write `weight` with the scales that `codes` has, so that its errors cancel on the rows of `inputs`."""
    tiles = list(codes.tiles(WIDEST_FIT * codes.shape[1]))
    for span in column_spans(codes):
        order = torch.linalg.vector_norm(inputs[:, span], dim=0).argsort(stable=True) + span.start
        spread = _unit_factor(inputs[:, order])
        for rows in tiles:
            levels = codes.read(rows).view(-1, codes.shape[1])
            levels[:, order] = _round_in_order(codes, rows, weight, order, spread, dither).T
            codes.write(rows, levels.view(-1, codes.group_size))


def _round_in_order(
    codes: Layout, rows: slice, weight: Tensor, order: Tensor, spread: Tensor, dither: Stream | None
) -> Tensor:
    """The levels of the columns in `order`, a row for each. Going from the last to the first needs no inverse."""
    height = rows.stop - rows.start
    scale, shift = codes.scale_and_shift(rows)
    scale = scale.float().view(height, -1).T.contiguous()
    shift = torch.zeros_like(scale) if shift is None else shift.float().view(height, -1).T.contiguous()
    groups = (order // codes.group_size).tolist()
    errors = weight[rows].T[order].float()  # a column is whole until it is rounded
    levels = torch.empty_like(errors)
    for start in reversed(range(0, len(errors), COLUMNS_AT_ONCE)):
        stop = min(start + COLUMNS_AT_ONCE, len(errors))
        aims = errors[start:stop].addmm(spread[stop:, start:stop].T, errors[stop:])
        for index in reversed(range(start, stop)):
            group = groups[index]
            aim = aims[index - start].addmv_(errors[index + 1 : stop].T, spread[index + 1 : stop, index])
            levels[index] = rounded(codes.grid, aim.add_(shift[group]).div_(scale[group]), dither)
            errors[index].add_(shift[group]).addcmul_(levels[index], scale[group], value=-1)
    return levels


def _unit_factor(inputs: Tensor) -> Tensor:
    """L in the damped XᵀX = L·D·Lᵀ, where L's diagonal is 1."""
    gram = for_solving(inputs.T @ inputs)
    gram.diagonal().add_(DAMPING * gram.diagonal().mean() + 1e-20)
    factor = torch.linalg.cholesky(gram).to(inputs)
    return factor.div_(factor.diagonal().clone())
