"""GGUF's block types, kept byte for byte as a file has them. Codes can move, while the scales among them stay."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quzo.quant import cpu_kernel, matmul
from hf_quzo.quant.grids import GRIDS, Grid
from hf_quzo.quant.layouts.base import Layout

_NO_SCALE = 1e-30  # stands in for a scale of 0, by which a step could not be divided


class _Plane(NamedTuple):
    """Some bits of each code, from the byte `start` on. Each `run` of bytes holds `run` codes in its lowest bits, the
    next `run` codes above them, and so on."""

    start: int
    bits: int
    run: int
    place: int = 0  # of these bits in the code


class _Format(NamedTuple):
    grid: Grid
    weights: int  # in a block
    size: int  # of a block, in bytes
    planes: tuple[_Plane, ...]


_FORMATS = {
    spec.grid.name: spec
    for spec in (
        _Format(Grid("Q8_0", 8, -128, 127, 8), 32, 34, (_Plane(2, 8, 32),)),
        _Format(Grid("Q4_0", 4, -8, 7, 2), 32, 18, (_Plane(2, 4, 16),)),
        _Format(Grid("Q4_1", 4, 0, 15, 3), 32, 20, (_Plane(4, 4, 16),)),
        _Format(Grid("Q5_0", 5, -16, 15, 6), 32, 22, (_Plane(6, 4, 16), _Plane(2, 1, 1, 4))),
        _Format(Grid("Q5_1", 5, 0, 31, 7), 32, 24, (_Plane(8, 4, 16), _Plane(4, 1, 1, 4))),
        _Format(Grid("Q4_K", 4, 0, 15, 12), 256, 144, (_Plane(16, 4, 32),)),
        _Format(Grid("Q5_K", 5, 0, 31, 13), 256, 176, (_Plane(48, 4, 32), _Plane(16, 1, 32, 4))),
        _Format(Grid("Q6_K", 6, -32, 31, 14), 256, 210, (_Plane(0, 4, 64), _Plane(128, 2, 32, 4))),
    )
}
BLOCK_GRIDS = {name: spec.grid for name, spec in _FORMATS.items()}


@dataclass
class Blocks(Layout):
    """`data` has the bytes of one row of the matrix in each of its rows."""

    grid: Grid
    shape: tuple[int, int]
    data: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    takes_int8_activations = True

    @classmethod
    def empty(cls, grid: Grid, shape: tuple[int, int], _dtype: Any, device: torch.device | str) -> "Blocks":
        spec = _FORMATS[grid.name]
        return cls(
            grid, shape, torch.zeros(shape[0], shape[1] // spec.weights * spec.size, dtype=torch.uint8, device=device)
        )

    @property
    def group_size(self) -> int:
        return 16 if self.grid.name == "Q6_K" else 32

    @property
    def kernel(self) -> matmul.Kernel | None:
        return matmul.integer_kernel(self.data.device, GRIDS["int4"]) if self.data.is_cpu else None

    def rows(self, chosen: Tensor | slice) -> "Blocks":
        data = self.data[chosen]
        return Blocks(self.grid, (len(data), self.shape[1]), data)

    def read(self, rows: slice) -> Tensor:
        blocks, spec = self._blocks(rows), _FORMATS[self.grid.name]
        codes = blocks.new_zeros(len(blocks), spec.weights)
        for plane in spec.planes:
            packed, offsets = self._bytes_of(blocks, plane)
            codes |= ((packed[:, :, None] >> offsets) & (2**plane.bits - 1)).flatten(1) << plane.place
        levels = codes.view(torch.int8).float() if self.grid.bits == 8 else codes.float().add_(self.grid.low)
        return levels.view(-1, self.group_size)

    def write(self, rows: slice, levels: Tensor) -> None:
        blocks = self._blocks(rows)
        codes = (levels if self.grid.bits == 8 else levels - self.grid.low).to(torch.int8).view(torch.uint8)
        for plane in _FORMATS[self.grid.name].planes:
            packed, offsets = self._bytes_of(blocks, plane)
            parts = (codes.reshape(*packed.shape[:2], -1, plane.run) >> plane.place) & (2**plane.bits - 1)
            packed.copy_((parts << offsets).sum(2, dtype=torch.uint8))

    def scale_and_shift(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        scale, shift = self._scales(self._blocks(rows))
        return scale.where(scale != 0, _NO_SCALE), shift

    def set_scales(self, rows: slice, scale: Tensor, shift: Tensor | None) -> None:
        """For the types of 32 weights. Both are rounded to half precision."""
        values = scale if shift is None else torch.cat([scale, -shift], 1)
        self._blocks(rows)[:, : 2 * values.shape[1]] = values.half().contiguous().view(torch.uint8)

    def fit_range(self, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        """The scales stay."""

    def dequantize(self, rows: slice | None = None) -> Tensor:
        part = self.rows(rows or slice(None))
        if part.data.is_cpu and cpu_kernel.variants():
            return cpu_kernel.dequantize(part.data, self.grid.gguf_type, part.shape)
        scale, shift = self._scales(part._blocks(slice(None)))
        values = part.read(slice(None)).mul_(scale)
        return (values if shift is None else values.sub_(shift)).view(part.shape)

    def multiply(self, x: Tensor, rows: Tensor | None, int8_activations: bool) -> Tensor:
        return (matmul.int8_product if int8_activations else matmul.float_product)(x, self, rows)

    def _blocks(self, rows: slice) -> Tensor:
        return self.data[rows].view(-1, _FORMATS[self.grid.name].size)

    def _bytes_of(self, blocks: Tensor, plane: _Plane) -> tuple[Tensor, Tensor]:
        """A view of them as (blocks, runs, run), and the offsets of the codes within a byte."""
        length = _FORMATS[self.grid.name].weights * plane.bits // 8
        offsets = torch.arange(0, 8, plane.bits, dtype=torch.uint8, device=blocks.device)[:, None]
        return blocks[:, plane.start : plane.start + length].unflatten(1, (-1, plane.run)), offsets

    def _scales(self, blocks: Tensor) -> tuple[Tensor, Tensor | None]:
        def half(start: int) -> Tensor:
            return blocks[:, start : start + 2].clone().view(torch.float16).float()

        if self.grid.name == "Q6_K":
            return (half(208) * blocks[:, 192:208].view(torch.int8)).view(-1, 1), None
        if self.grid.name in ("Q4_K", "Q5_K"):  # a 6-bit scale and minimum for each eighth, in 12 bytes
            first, second, rest = blocks[:, 4:16].split(4, 1)
            scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
            minimums = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
            return (half(0) * scales).view(-1, 1), (half(2) * minimums).view(-1, 1)
        return half(0), None if self.grid.low else -half(2)
