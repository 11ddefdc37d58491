"""Updates that wait in a low-rank factor, because rounding each one onto a coarse grid would bury it in noise."""

import torch
from torch import Tensor

from hf_quzo.quant.grids import Grid
from hf_quzo.quant.kernels import feedback
from hf_quzo.quant.kernels.feedback import COLUMNS_AT_ONCE
from hf_quzo.quant.layouts.base import RoundingStats, add_to_codes
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

WEIGHTS_AT_ONCE = 2**20
DAMPING = 0.1
LONGEST_INPUT = 20  # times the median


def truncated_sum(left: Tensor, right: Tensor, new_left: Tensor, new_right: Tensor) -> tuple[Tensor, Tensor]:
    """`left @ right + new_left @ new_right`, cut back to the first one's rank. The right factor's rows are unit."""
    rank = len(right)
    if len(new_right) > 3 * rank:
        # Keep what lies in either of the present subspaces, and a sketch of the rest.
        sketch = new_left @ (new_right @ torch.cat([right, new_right[:rank]]).T)
        basis = torch.linalg.qr(for_solving(torch.cat([left, sketch], 1))).Q.to(left)
        new_right = (basis.T @ new_left) @ new_right
        new_left = basis
    basis, triangle = (part.to(left) for part in torch.linalg.qr(for_solving(torch.cat([right, new_right]).T)))
    whole = torch.cat([left, new_left], 1) @ triangle.T
    strongest = torch.linalg.eigh(for_solving(whole.T @ whole).double()).eigenvectors[:, -rank:].float().to(left.device)
    missing = rank - strongest.shape[1]  # in a layer that is narrower than the rank
    strongest = torch.nn.functional.pad(strongest, (0, missing))
    return whole @ strongest, strongest.T @ basis.T


def round_pending(layer: QuantLinear, inputs: Tensor | None, stream: Stream) -> RoundingStats:
    """Move the pending factor into the codes. Given some of the layer's `inputs`, errors are made to cancel on them."""
    left = layer.pending_left
    right = layer.pending_right
    codes = layer.matrix
    layer.pending_left = layer.pending_right = None
    if left is None or right is None or not left.any():
        return RoundingStats()
    was_untuned = not layer.tuned
    layer.tuned = True
    if was_untuned:
        layer.rounded_update = (left.cpu(), right.cpu())
    if inputs is None:
        return add_to_codes(codes, lambda rows: left[rows] @ right, stream)
    inputs = _clipped(inputs.to(right))
    gains = _feedback_gains(for_solving(inputs)).to(inputs)
    round_tile = _round_with_feedback
    if feedback.suits(codes.grid, right):
        round_tile = feedback.round_with_feedback
        inputs, gains = map(feedback.by_column, (inputs, gains))
    stats = RoundingStats()
    for rows in codes.tiles(max(WEIGHTS_AT_ONCE, len(left) * right.shape[1] // 32)):
        change = left[rows] @ right
        levels = codes.read(rows).view(change.shape)
        scale = codes.scale_and_shift(rows)[0].float().expand(-1, codes.group_size).reshape(change.shape)
        noise = stream.uniform(change.shape)
        stats += RoundingStats(*round_tile(codes.grid, levels, change, scale, noise, inputs, gains))
        codes.write(rows, levels.view(-1, codes.group_size))
    return stats


def _clipped(inputs: Tensor) -> Tensor:
    """One input that is far longer than the rest would set the damping for all."""
    lengths = inputs.norm(dim=1, keepdim=True)
    return inputs * (LONGEST_INPUT * lengths[lengths > 0].median() / lengths).nan_to_num(1, 1).clamp(max=1)


def _feedback_gains(inputs: Tensor) -> Tensor:
    """For each column, its part in the smallest change of the columns from there on that undoes an output error."""
    gram = inputs.new_zeros(len(inputs), len(inputs))
    gram.diagonal().add_(DAMPING * inputs.square().sum(1).mean() + 1e-20)
    gains = []
    for block in reversed(inputs.split(COLUMNS_AT_ONCE, 1)):
        gains.append(torch.cholesky_solve(block, torch.linalg.cholesky(gram.addmm_(block, block.T))))
    return torch.cat(gains[::-1], 1)


def _round_with_feedback(
    grid: Grid, levels: Tensor, change: Tensor, scale: Tensor, noise: Tensor, inputs: Tensor, gains: Tensor
) -> tuple[int, int]:
    """Columns are rounded in turn, each also making up for the errors so far. Those have mean 0, so no bias enters.

    Moves `levels` in place. Returns how many changed and how many were clamped.
    """
    wanted = torch.empty_like(levels)
    error = change.new_zeros(len(change), len(inputs))
    for start in range(0, change.shape[1], COLUMNS_AT_ONCE):
        part = (slice(None), slice(start, start + COLUMNS_AT_ONCE))
        wanted[part] = grid.round(levels[part], (change[part] - error @ gains[part]) / scale[part], noise[part])
        moves = wanted[part].clamp(grid.low, grid.high) - levels[part]
        error.addmm_(moves * scale[part] - change[part], inputs[part].T)
    new = wanted.clamp(grid.low, grid.high)
    counts = int((new != levels).count_nonzero()), int((new != wanted).count_nonzero())
    levels.copy_(new)
    return counts
