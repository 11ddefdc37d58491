"""The values that a code can take."""

from dataclasses import dataclass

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

    def group_size(self, in_features: int) -> int:
        """How many weights of a row share a scale."""
        if not self.affine:
            return in_features
        return next((size for size in (128, 96, 64, 32) if in_features > 128 and in_features % size == 0), in_features)

    def nearest(self, levels: Tensor) -> Tensor:
        return levels.round()

    def round(self, levels: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        """`levels + step` rounded without bias, and not yet clamped."""
        return round_integer(step, noise).add_(levels)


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
