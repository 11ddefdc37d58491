"""The values that a code can take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant.rounding import FLOAT8_MAX, round_float8, round_integer


@dataclass(frozen=True)
class Grid:
    """The integers from `low` to `high`."""

    name: str
    bits: int
    low: float
    high: float
    gguf_type: int = 0  # its number, if it is one of GGUF's block types

    @property
    def affine(self) -> bool:
        """Whether a weight is scale·code − shift, rather than scale·code."""
        return self.bits < 8

    @property
    def coarse(self) -> bool:
        """Whether rounding every step would bury the updates in noise."""
        return self.high - self.low < 254

    @property
    def spacing(self) -> float:
        """The mean distance between neighbouring levels."""
        return (self.high - self.low) / (2**self.bits - 1)

    def group_size(self, in_features: int) -> int:
        """How many weights of a row share a scale."""
        if not self.affine:
            return in_features
        if in_features <= 128:
            return in_features
        return next((size for size in (128, 96, 64, 32) if in_features % size == 0), in_features)

    def nearest(self, levels: Tensor) -> Tensor:
        return levels.round()

    def round(self, levels: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        """`levels + step` rounded without bias, and not yet clamped."""
        return round_integer(step, noise).add_(levels)

    def decode(self, stored: Tensor) -> Tensor:
        """The levels that a block's bits stand for. Whole bytes are signed, and fewer bits count up from `low`."""
        return stored.view(torch.int8).float() if self.bits == 8 else stored.float().add_(self.low)

    def encode(self, levels: Tensor) -> Tensor:
        return (levels if self.bits == 8 else levels - self.low).to(torch.int8).view(torch.uint8)


@dataclass(frozen=True)
class TableGrid(Grid):
    """Integers that are unevenly spaced. What is stored is their place in `values`."""

    values: tuple[int, ...] = ()

    def nearest(self, levels: Tensor) -> Tensor:
        return self.round(levels, torch.zeros_like(levels), torch.full_like(levels, 0.5))

    def round(self, levels: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        ordered = sorted(set(self.values))
        # One more value at each end, so that what leaves the range is seen to be clamped.
        table = levels.new_tensor([2 * ordered[0] - ordered[1], *ordered, 2 * ordered[-1] - ordered[-2]])
        wanted = (levels + step).contiguous()
        index = torch.bucketize(wanted, table[1:-1], right=True)
        below = table[index]
        above = table[index + 1]
        return above.where((wanted - below) / (above - below) + noise >= 1, below)

    def decode(self, stored: Tensor) -> Tensor:
        return torch.tensor(self.values, dtype=torch.float32, device=stored.device)[stored.int()]

    def encode(self, levels: Tensor) -> Tensor:
        span = range(int(self.low), int(self.high) + 1)
        places = [self.values.index(value) if value in self.values else 0 for value in span]
        return torch.tensor(places, dtype=torch.uint8, device=levels.device)[(levels - self.low).int()]


class Float8Grid(Grid):
    """The e4m3 numbers."""

    coarse = True

    def nearest(self, levels: Tensor) -> Tensor:
        return levels  # storing them rounds them

    def round(self, levels: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        return round_float8(levels + step, noise)


GRIDS = {
    "int8": Grid("int8", 8, -128, 127),
    "int4": Grid("int4", 4, 0, 15),
    "int2": Grid("int2", 2, 0, 3),
    "float8": Float8Grid("float8", 8, -FLOAT8_MAX, FLOAT8_MAX),
}


def grid_named(name: str) -> Grid:
    if name not in GRIDS:
        raise QuZOError(f"Unknown weights {name!r}. Choose one of: {', '.join(GRIDS)}.")
    return GRIDS[name]
