"""Adds a change to a layer's codes by unbiased stochastic rounding, one cache-sized tile at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hf_quzo.quant import cpu_kernel
from hf_quzo.quant.codes import Codes
from hf_quzo.quant.randomness import Stream


@dataclass
class Tally:
    """How many codes were moved, and how many were held back at the end of their range."""

    changed: int = 0
    clamped: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.changed + other.changed, self.clamped + other.clamped)


def add_to_codes(codes: Codes, change: Callable[[slice], Tensor], stream: Stream) -> Tally:
    """`change` gives the fp32 change of some rows, which is used up."""
    tally, grid = Tally(), codes.grid
    fused = grid.name == "int8" and codes.data.is_cpu and codes.data.is_contiguous() and cpu_kernel.variants()
    for rows in codes.tiles():
        if fused:
            data = codes.data[rows]
            tally += Tally(
                *cpu_kernel.add_rounded(data, change(rows), codes.scale[rows], *stream.uniform_parts(data.shape))
            )
            continue
        steps = change(rows).view(-1, codes.group_size).div_(codes.scale[codes.groups(rows)])
        old = codes.read(rows)
        wanted = grid.round(old, steps, stream.uniform(old.shape))
        new = wanted.clamp(grid.low, grid.high)
        codes.write(rows, new)
        tally += Tally(int((new != old).count_nonzero()), int((new != wanted).count_nonzero()))
    return tally
