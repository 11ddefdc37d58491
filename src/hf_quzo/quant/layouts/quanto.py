"""optimum-quanto's layouts: int8 and float8 with a scale for each row, and int4 and int2 packed in groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant import matmul
from hf_quzo.quant.grids import Grid
from hf_quzo.quant.kernels import cpu, select
from hf_quzo.quant.layouts.base import SMALLEST_SCALE, Layout, RoundingStats
from hf_quzo.quant.randomness import Stream


@dataclass
class Codes(Layout):
    """What the layouts share. Constructing it gives the one for its grid, as `Path` does for a system."""

    grid: Grid
    shape: tuple[int, int]
    data: Tensor
    scale: Tensor
    shift: Tensor | None = None
    storage: ClassVar[torch.dtype] = torch.uint8

    def __new__(cls, grid: Grid | None = None, *_: Any, **__: Any) -> "Codes":
        return object.__new__(_LAYOUTS[grid.name] if grid else cls)

    @classmethod
    def empty(cls, grid: Grid, shape: tuple[int, int], dtype: torch.dtype, device: torch.device | str) -> "Codes":
        layout = _LAYOUTS[grid.name]
        size = grid.group_size(shape[1])
        groups = shape[0] * shape[1] // size
        data = torch.zeros(-(-groups * grid.bits // 8), size, dtype=layout.storage, device=device)
        scale = torch.ones(groups, 1, dtype=dtype, device=device)
        return layout(grid, shape, data, scale, torch.zeros_like(scale) if grid.affine else None)

    @classmethod
    def from_float(cls, weight: Tensor, grid: Grid) -> "Codes":
        """Round to nearest in the weight's own dtype, which gives the very codes that quanto would."""
        codes = cls.empty(grid, (weight.shape[0], weight.shape[1]), weight.dtype, weight.device)
        for rows in codes.tiles():
            values = weight[rows].reshape(-1, codes.group_size)
            if not values.sum(dtype=torch.float32).isfinite():
                raise QuZOError("A weight matrix holds NaN or infinity and cannot be quantized. Check the checkpoint.")
            codes.fit_range(rows, values)
            codes.write(rows, grid.nearest(codes.to_levels(rows, values)).clamp_(grid.low, grid.high))
        return codes

    @property
    def group_size(self) -> int:
        return self.data.shape[1]

    @property
    def takes_int8_activations(self) -> bool:
        return self.group_size % matmul.BLOCK == 0

    @property
    def kernel(self) -> select.Kernel | None:
        return kernel_for(self.data.device, self.grid)

    def groups(self, rows: slice) -> slice:
        per_row = self.shape[1] // self.group_size
        return slice(rows.start * per_row, rows.stop * per_row)

    def scale_and_shift(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        groups = self.groups(rows)
        return self.scale[groups], None if self.shift is None else self.shift[groups]

    def fit_range(self, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        """Make the grid span `values`: in every group, or in those that `where` marks."""
        low = values.amin(1, keepdim=True)
        high = values.amax(1, keepdim=True)
        scale, shift = self.scale_and_shift(rows)
        fitted = (high.maximum(-low) if shift is None else high - low) / self.grid.high
        for old, new in ((scale, fitted.where(fitted > 0, SMALLEST_SCALE)), (shift, -low)):
            if old is not None:
                old.copy_(new if where is None else new.where(where, old))

    def widen(self, rows: slice, values: Tensor) -> None:
        levels = self.to_levels(rows, values)
        # Half a step of overhang is let through: clamping it loses less than moving every code of the group.
        outside = (levels < self.grid.low - 0.5) | (levels > self.grid.high + 0.5)
        self.fit_range(rows, values, where=outside.any(1, keepdim=True))


def kernel_for(device: torch.device, grid: Grid) -> select.Kernel | None:
    return select.integer_kernel(device, grid, Codes.from_float, matmul.float_product)


class Int8Codes(Codes):
    storage = torch.int8

    def read(self, rows: slice) -> Tensor:
        return self.data[rows].float()

    def write(self, rows: slice, levels: Tensor) -> None:
        self.data[rows] = levels

    def add(self, rows: slice, change: Tensor, stream: Stream) -> RoundingStats:
        if not (self.data.is_cpu and self.data.is_contiguous() and cpu.variants()):
            return super().add(rows, change, stream)
        data = self.data[rows]
        return RoundingStats(*cpu.add_rounded(data, change, self.scale[rows], *stream.uniform_parts(data.shape)))


class Float8Codes(Codes):
    """Kept as bytes, so that `model.to(dtype)` leaves them alone."""

    takes_int8_activations = False

    def read(self, rows: slice) -> Tensor:
        return self.data[rows].view(torch.float8_e4m3fn).float()

    def write(self, rows: slice, levels: Tensor) -> None:
        self.data[rows] = levels.to(torch.float8_e4m3fn).view(torch.uint8)


class PackedCodes(Codes):
    """The groups lie in planes: the first ones in the lowest bits of each byte, and the next above them."""

    def read(self, rows: slice) -> Tensor:
        parts = [(packed >> offset).bitwise_and_(int(self.grid.high)) for packed, offset in self._planes(rows)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).float()

    def write(self, rows: slice, levels: Tensor) -> None:
        rest = levels.to(torch.uint8)
        for packed, offset in self._planes(rows):
            packed.bitwise_and_(255 ^ (int(self.grid.high) << offset)).bitwise_or_(rest[: len(packed)] << offset)
            rest = rest[len(packed) :]

    def _planes(self, rows: slice) -> Iterator[tuple[Tensor, int]]:
        groups = self.groups(rows)
        height = len(self.data)
        for plane in range(groups.start // height, (groups.stop - 1) // height + 1):
            top = plane * height
            yield self.data[max(groups.start - top, 0) : groups.stop - top], plane * self.grid.bits


_LAYOUTS: dict[str, Any] = {"int8": Int8Codes, "int4": PackedCodes, "int2": PackedCodes, "float8": Float8Codes}
