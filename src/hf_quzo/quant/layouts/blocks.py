"""GGUF's block types, kept byte for byte as a file has them. Tuning moves the codes, and the scales among them stay."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant import matmul
from hf_quzo.quant.grids import GRIDS, Grid
from hf_quzo.quant.kernels import cpu, select
from hf_quzo.quant.kernels.select import Kernel
from hf_quzo.quant.layouts.base import Layout
from hf_quzo.quant.layouts.block_formats import BLOCK_FORMATS, BlockFormat, half_at, read_planes, write_planes
from hf_quzo.quant.layouts.quanto import kernel_for
from hf_quzo.quant.randomness import Stream

BLOCK_GRIDS = {name: block_format.grid for name, block_format in BLOCK_FORMATS.items()}
_NO_SCALE = 1e-30  # stands in for a scale of 0, by which a step could not be divided
_WIDENINGS = tuple(2 ** (power / 4) for power in range(1, 41))
_DOUBLINGS = _WIDENINGS[3::4]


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
        block_format = BLOCK_FORMATS[grid.name]
        row_bytes = shape[1] // block_format.weights * block_format.size
        return cls(grid, shape, torch.zeros(shape[0], row_bytes, dtype=torch.uint8, device=device))

    @property
    def format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.grid.name]

    @property
    def group_size(self) -> int:
        return self.format.group_size

    @property
    def kernel(self) -> Kernel | None:
        if self.data.is_cpu:  # where every type shares the tiles that are timed
            return kernel_for(self.data.device, GRIDS["int4"])
        return select.integer_kernel(self.data.device, self.grid, _any_blocks, matmul.float_product)

    def rows(self, chosen: Tensor | slice) -> "Blocks":
        data = self.data[chosen]
        return type(self)(self.grid, (len(data), self.shape[1]), data)

    def read(self, rows: slice) -> Tensor:
        return self.grid.decode(self._stored_codes(rows)).view(-1, self.group_size)

    def write(self, rows: slice, levels: Tensor) -> None:
        write_planes(self._blocks(rows), self.format.planes, self.grid.encode(levels.reshape(-1, self.format.weights)))

    def scale_and_shift(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        scale, shift = self._scales(rows)
        return scale.where(scale != 0, _NO_SCALE), shift

    def floats(self, rows: slice) -> Iterator[Tensor]:
        """The numbers among the bytes, all of which are finite in a sound file."""
        yield from (self._blocks(rows)[:, start : start + 2].view(torch.float16) for start in self.format.halves)

    def set_scales(self, rows: slice, scale: Tensor, shift: Tensor | None) -> None:
        """For Q8_0 and Q4_1. Both are rounded to half precision."""
        values = scale if shift is None else torch.cat([scale, -shift], 1)
        self._blocks(rows)[:, : 2 * values.shape[1]] = values.half().contiguous().view(torch.uint8)

    def widen(self, rows: slice, values: Tensor) -> None:
        """Each block's range is stretched about 0, by the factor with which `values` are rounded best."""
        least = self._rounding_error(rows, values, 1.0)
        factors = torch.ones_like(least)
        for factor in _WIDENINGS if self.format.halves else _DOUBLINGS:
            error = self._rounding_error(rows, values, factor)
            is_better = error < least
            if not is_better.any():
                break
            factors[is_better] = factor
            least = least.minimum(error)
        blocks = self._blocks(rows)
        for start in self.format.halves:
            blocks[:, start : start + 2] = (half_at(blocks, start) * factors).half().view(torch.uint8)
        if not self.format.halves:  # MXFP4's scale is an exponent
            blocks[:, :1] += factors.log2().round().to(torch.uint8)

    def dequantize(self, rows: slice | None = None) -> Tensor:
        rows = rows or slice(None)
        if self.data.is_cpu and cpu.variants():
            return cpu.dequantize(self.rows(rows))
        scale, shift = self._scales(rows)
        values = self.read(rows).mul_(scale)
        if shift is not None:
            values.sub_(shift)
        return values.view(-1, self.shape[1])

    def _blocks(self, rows: slice) -> Tensor:
        return self.data[rows].view(-1, self.format.size)

    def _stored_codes(self, rows: slice) -> Tensor:
        return read_planes(self._blocks(rows), self.format.planes, self.format.weights)

    def _scales(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        scale, shift = self.format.scales(self._blocks(rows))
        return scale.reshape(-1, 1), None if shift is None else shift.reshape(-1, 1)

    def _rounding_error(self, rows: slice, values: Tensor, factor: float) -> Tensor:
        """For each block, the squared error of rounding to nearest if its range were `factor` times as wide."""
        scale, _ = self.scale_and_shift(rows)
        levels = self.to_levels(rows, values / factor)
        rounded = self.grid.nearest(levels).clamp_(self.grid.low, self.grid.high)
        errors = (rounded - levels) * scale * factor
        return errors.view(-1, self.format.weights).square().sum(1, keepdim=True)


def _any_blocks(weight: Tensor, grid: Grid) -> Blocks:
    """Random codes of the weight's shape and on its device, with small scales, to try a kernel on."""
    codes = Blocks.empty(grid, (weight.shape[0], weight.shape[1]), None, weight.device)
    blocks = codes.data.copy_(Stream("blocks").bits(codes.data.shape, torch.uint8)).view(-1, codes.format.size)
    for start in codes.format.halves:
        blocks[:, start : start + 2] = torch.tensor([2**-12], dtype=torch.float16).view(torch.uint8).to(blocks)
    if not codes.format.halves:  # MXFP4's scale is an exponent
        blocks[:, 0] = 120
    return codes


@functools.cache
def cpu_outruns(device: torch.device) -> bool:
    """Whether the CPU's integer kernels beat float arithmetic there, on a layer of a usual size and type."""
    weight = torch.empty(2048, 2048)
    x = Stream("x").normal((256, 2048))
    codes = _any_blocks(weight, BLOCK_GRIDS["Q4_K"])
    if codes.kernel is None:
        return False
    there = replace(codes, data=codes.data.to(device))
    return select.best_seconds(codes.kernel, x, codes) < select.best_seconds(matmul.float_product, x.to(device), there)
