"""Error feedback: what rounding a step leaves over is carried to the next one, in a byte for each weight.

Rounding every step afresh adds a variance of s·|δ| each time, for a grid of spacing s. With the remainder carried, the
codes are one stochastic rounding of the sum of all steps, whose variance is s·|Σ δ|.
"""

import torch
from torch import Tensor

from hf_quzo.estimators.targets import Change, CodesTarget, FactorSteps
from hf_quzo.quant.layouts.base import Layout, RoundingStats
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.rounding import round_integer

PLACES = 256  # between two neighbouring codes


class ResidualTarget(CodesTarget):
    """A quantized layer whose codes move once the steps so far add up to it.

    Args:
        target: The layer's plain target.
        residuals: By the targets' names, how near each weight is to its next code. A first step adds this layer's.
    """

    def __init__(self, target: CodesTarget, residuals: dict[str, Tensor]) -> None:
        super().__init__(target.name, target.module)
        self._residuals = residuals

    def add(self, change: Change, stream: Stream) -> RoundingStats:
        assert not isinstance(change, FactorSteps)
        if self.name not in self._residuals:  # at random, or no code would move until the steps reached half a spacing
            self._residuals[self.name] = stream.bits(self.shape, torch.uint8).clone()
        residual = self._residuals[self.name] = self._residuals[self.name].to(self.device)
        self.module.tuned = True
        codes = self.module.matrix
        stats = RoundingStats()
        for rows in codes.tiles():
            stats += _add(codes, rows, change.rows(rows), residual[rows].view(-1, codes.group_size), stream)
        return stats


def _add(codes: Layout, rows: slice, change: Tensor, residual: Tensor, stream: Stream) -> RoundingStats:
    """The residual serves as the rounding's noise, and takes what the codes do not."""
    grid = codes.grid
    old = codes.read(rows)
    steps = change.view(old.shape).div_(codes.scale_and_shift(rows)[0])
    below = grid.round(old, steps, steps.new_zeros(()))
    place = grid.round(old, steps, steps.new_ones(())).sub_(below).div_(PLACES)  # grids may be uneven
    steps = round_integer(steps.div_(place), stream.uniform(old.shape)).mul_(place)
    wanted = grid.round(old, steps, (residual + 0.5) / PLACES)
    new = wanted.clamp(grid.low, grid.high)
    residual.copy_((old - new).add_(steps).div_(place).add_(residual).round_().clamp_(0, PLACES - 1))
    codes.write(rows, new)
    return RoundingStats(int((new != old).count_nonzero()), int((new != wanted).count_nonzero()))
