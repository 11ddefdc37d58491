"""A weight matrix as integer codes, in optimum-quanto's layout, read and written a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant.rounding import FLOAT8_MAX, round_float8, round_integer

CACHE_TILE = 2**17  # weights in a tile whose temporaries stay in a CPU's cache
DEVICE_TILE = 2**23
SMALLEST_SCALE = 2**-14  # for a constant group, which could never be trained at scale 0


@dataclass(frozen=True)
class Grid:
    """The values that a code can take."""

    name: str
    bits: int
    low: float
    high: float

    @property
    def affine(self) -> bool:
        """Whether a weight is scale·code − shift in groups, rather than scale·code in rows."""
        return self.bits < 8

    @property
    def coarse(self) -> bool:
        """Whether rounding every step would bury the updates in noise."""
        return self.name != "int8"

    def group_size(self, in_features: int) -> int:
        if not self.affine:
            return in_features
        return next((size for size in (128, 96, 64, 32) if in_features > 128 and in_features % size == 0), in_features)

    def round(self, levels: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        """`levels + step` rounded without bias, and not yet clamped."""
        if self.name == "float8":
            return round_float8(levels + step, noise)
        return round_integer(step, noise).add_(levels)


GRIDS = {
    grid.name: grid
    for grid in (
        Grid("int8", 8, -128, 127),
        Grid("int4", 4, 0, 15),
        Grid("int2", 2, 0, 3),
        Grid("float8", 8, -FLOAT8_MAX, FLOAT8_MAX),
    )
}


def grid_named(name: str) -> Grid:
    if name not in GRIDS:
        raise QuZOError(f"Unknown weights {name!r}. Choose one of: {', '.join(GRIDS)}.")
    return GRIDS[name]


@dataclass
class Codes:
    """A view of one layer's buffers. `data` has one row for each group, and packs several groups below 8 bits."""

    grid: Grid
    shape: tuple[int, int]
    data: Tensor
    scale: Tensor
    shift: Tensor | None = None

    @classmethod
    def empty(cls, grid: Grid, shape: tuple[int, int], dtype: torch.dtype, device: torch.device | str) -> "Codes":
        size = grid.group_size(shape[1])
        groups = shape[0] * shape[1] // size
        # float8 is kept as bytes, so that `model.to(dtype)` leaves it alone.
        storage = torch.int8 if grid.name == "int8" else torch.uint8
        data = torch.zeros(-(-groups * grid.bits // 8), size, dtype=storage, device=device)
        scale = torch.ones(groups, 1, dtype=dtype, device=device)
        return cls(grid, shape, data, scale, torch.zeros_like(scale) if grid.affine else None)

    @classmethod
    def from_float(cls, weight: Tensor, grid: Grid) -> "Codes":
        """Round to nearest in the weight's own dtype, which gives the very codes that quanto would."""
        codes = cls.empty(grid, (weight.shape[0], weight.shape[1]), weight.dtype, weight.device)
        for rows in codes.tiles():
            values = weight[rows].reshape(-1, codes.group_size)
            if not values.sum(dtype=torch.float32).isfinite():
                raise QuZOError("A weight matrix holds NaN or infinity and cannot be quantized. Check the checkpoint.")
            codes.fit_range(rows, values)
            levels = codes.to_levels(rows, values)
            codes.write(rows, (levels if grid.name == "float8" else levels.round_()).clamp_(grid.low, grid.high))
        return codes

    @property
    def group_size(self) -> int:
        return self.data.shape[1]

    def tiles(self, size: int | None = None) -> Iterator[slice]:
        size = size or (CACHE_TILE if self.data.device.type == "cpu" else DEVICE_TILE)
        height = max(1, size // self.shape[1])
        return (slice(top, min(top + height, self.shape[0])) for top in range(0, self.shape[0], height))

    def groups(self, rows: slice) -> slice:
        per_row = self.shape[1] // self.group_size
        return slice(rows.start * per_row, rows.stop * per_row)

    def fit_range(self, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        """Make the grid span grouped `values`, in every group of `rows` or in those that `where` marks."""
        groups, low, high = self.groups(rows), values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        scale = (high - low if self.grid.affine else high.maximum(-low)) / self.grid.high
        scale = scale.where(scale > 0, SMALLEST_SCALE)
        self.scale[groups] = scale if where is None else scale.where(where, self.scale[groups])
        if self.shift is not None:
            self.shift[groups] = -low if where is None else (-low).where(where, self.shift[groups])

    def to_levels(self, rows: slice, values: Tensor) -> Tensor:
        """Where grouped `values` lie on the grid, unrounded."""
        groups = self.groups(rows)
        return (values if self.shift is None else values + self.shift[groups]) / self.scale[groups]

    def read(self, rows: slice) -> Tensor:
        """The codes of `rows` as fp32, one row for each group."""
        if self.grid.name == "float8":
            return self.data[rows].view(torch.float8_e4m3fn).float()
        if not self.grid.affine:
            return self.data[rows].float()
        parts = [(packed >> offset).bitwise_and_(int(self.grid.high)) for packed, offset in self._planes(rows)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).float()

    def write(self, rows: slice, levels: Tensor) -> None:
        if self.grid.name == "float8":
            self.data[rows] = levels.to(torch.float8_e4m3fn).view(torch.uint8)
        elif not self.grid.affine:
            self.data[rows] = levels
        else:
            rest = levels.to(torch.uint8)
            for packed, offset in self._planes(rows):
                packed.bitwise_and_(255 ^ (int(self.grid.high) << offset)).bitwise_or_(rest[: len(packed)] << offset)
                rest = rest[len(packed) :]

    def dequantize(self, rows: slice | None = None) -> Tensor:
        """The weights of `rows`, or of the whole matrix, in fp32."""
        rows = rows or slice(0, self.shape[0])
        values = self.read(rows).mul_(self.scale[self.groups(rows)])
        if self.shift is not None:
            values.sub_(self.shift[self.groups(rows)])
        return values.view(-1, self.shape[1])

    def _planes(self, rows: slice) -> Iterator[tuple[Tensor, int]]:
        """quanto stacks the groups in planes: the first ones in the lowest bits of each byte, the next above them."""
        groups, height = self.groups(rows), len(self.data)
        for plane in range(groups.start // height, (groups.stop - 1) // height + 1):
            top = plane * height
            yield self.data[max(groups.start - top, 0) : groups.stop - top], plane * self.grid.bits
