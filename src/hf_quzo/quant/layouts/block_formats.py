"""Where each of GGUF's block types keeps its codes and its scales. native/panels.h has the same formats in C."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_quzo.quant.grids import Grid, TableGrid

Scales = tuple[Tensor, Tensor | None]  # the scales and the shifts, with a row for each block
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # e2m1, doubled


class Plane(NamedTuple):
    """Some bits of each number, from the byte `start` on. Each `run` of bytes holds `run` numbers in its lowest bits,
    the next `run` numbers above them, and so on."""

    start: int
    bits: int
    run: int
    place: int = 0  # of these bits in the number


class BlockFormat(NamedTuple):
    grid: Grid
    weights: int  # in a block
    size: int  # of a block, in bytes
    planes: tuple[Plane, ...]  # of the codes
    halves: tuple[int, ...]  # where the half-precision numbers lie that multiply the whole block
    scales: Callable[[Tensor], Scales]
    group_size: int = 32


def read_planes(blocks: Tensor, planes: tuple[Plane, ...], count: int) -> Tensor:
    """`count` unsigned numbers from each block."""
    numbers = blocks.new_zeros(len(blocks), count)
    for plane in planes:
        packed, offsets = _bytes_of(blocks, plane, count)
        numbers |= ((packed[:, :, None] >> offsets) & (2**plane.bits - 1)).flatten(1) << plane.place
    return numbers


def write_planes(blocks: Tensor, planes: tuple[Plane, ...], numbers: Tensor) -> None:
    for plane in planes:
        packed, offsets = _bytes_of(blocks, plane, numbers.shape[1])
        parts = (numbers.reshape(*packed.shape[:2], -1, plane.run) >> plane.place) & (2**plane.bits - 1)
        packed.copy_((parts << offsets).sum(2, dtype=torch.uint8))


def half_at(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].clone().view(torch.float16).float()


def _bytes_of(blocks: Tensor, plane: Plane, count: int) -> tuple[Tensor, Tensor]:
    """A view of them as (blocks, runs, run), and the offsets of the numbers within a byte."""
    length = count * plane.bits // 8
    offsets = torch.arange(0, 8, plane.bits, dtype=torch.uint8, device=blocks.device)[:, None]
    return blocks[:, plane.start : plane.start + length].unflatten(1, (-1, plane.run)), offsets


def _one_scale(blocks: Tensor) -> Scales:
    return half_at(blocks, 0), None


def _scale_and_minimum(blocks: Tensor) -> Scales:
    return half_at(blocks, 0), -half_at(blocks, 2)


def _q2_k_scales(blocks: Tensor) -> Scales:
    return half_at(blocks, 80) * (blocks[:, :16] & 15), half_at(blocks, 82) * (blocks[:, :16] >> 4)


def _q3_k_scales(blocks: Tensor) -> Scales:
    scales = read_planes(blocks, (Plane(96, 4, 8), Plane(104, 2, 4, 4)), 16)
    return half_at(blocks, 108) * (scales.float() - 32), None


def _q4_k_scales(blocks: Tensor) -> Scales:
    """A 6-bit scale and minimum for each eighth, in 12 bytes. Q5_K has the same."""
    first, second, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], 1)
    minimums = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], 1)
    return half_at(blocks, 0) * scales, half_at(blocks, 2) * minimums


def _q6_k_scales(blocks: Tensor) -> Scales:
    return half_at(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


def _iq4_xs_scales(blocks: Tensor) -> Scales:
    scales = read_planes(blocks, (Plane(4, 4, 1), Plane(2, 2, 1, 4)), 8)
    return half_at(blocks, 0) * (scales.float() - 32), None


def _power_of_two(blocks: Tensor) -> Scales:
    return torch.exp2(blocks[:, :1].float() - 128), None


_FORMATS = (
    BlockFormat(Grid("Q8_0", 8, -128, 127, 8), 32, 34, (Plane(2, 8, 32),), (0,), _one_scale),
    BlockFormat(
        Grid("Q6_K", 6, -32, 31, 14), 256, 210, (Plane(0, 4, 64), Plane(128, 2, 32, 4)), (208,), _q6_k_scales, 16
    ),
    BlockFormat(Grid("Q5_K", 5, 0, 31, 13), 256, 176, (Plane(48, 4, 32), Plane(16, 1, 32, 4)), (0, 2), _q4_k_scales),
    BlockFormat(Grid("Q5_0", 5, -16, 15, 6), 32, 22, (Plane(6, 4, 16), Plane(2, 1, 1, 4)), (0,), _one_scale),
    BlockFormat(Grid("Q5_1", 5, 0, 31, 7), 32, 24, (Plane(8, 4, 16), Plane(4, 1, 1, 4)), (0, 2), _scale_and_minimum),
    BlockFormat(Grid("Q4_K", 4, 0, 15, 12), 256, 144, (Plane(16, 4, 32),), (0, 2), _q4_k_scales),
    BlockFormat(Grid("Q4_0", 4, -8, 7, 2), 32, 18, (Plane(2, 4, 16),), (0,), _one_scale),
    BlockFormat(Grid("Q4_1", 4, 0, 15, 3), 32, 20, (Plane(4, 4, 16),), (0, 2), _scale_and_minimum),
    BlockFormat(TableGrid("IQ4_NL", 4, -127, 113, 20, _IQ4_VALUES), 32, 18, (Plane(2, 4, 16),), (0,), _one_scale),
    BlockFormat(TableGrid("IQ4_XS", 4, -127, 113, 23, _IQ4_VALUES), 256, 136, (Plane(8, 4, 16),), (0,), _iq4_xs_scales),
    BlockFormat(TableGrid("MXFP4", 4, -12, 12, 39, _FP4_VALUES), 32, 17, (Plane(1, 4, 16),), (), _power_of_two),
    BlockFormat(Grid("Q3_K", 3, -4, 3, 11), 256, 110, (Plane(32, 2, 32), Plane(0, 1, 32, 2)), (108,), _q3_k_scales, 16),
    BlockFormat(Grid("Q2_K", 2, 0, 3, 10), 256, 84, (Plane(16, 2, 32),), (80, 82), _q2_k_scales, 16),
)
BLOCK_FORMATS = {block_format.grid.name: block_format for block_format in _FORMATS}
