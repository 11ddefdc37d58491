"""`Layout`: what rounding, merging and multiplying need of a stored weight matrix."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from hf_quzo.quant.grids import Grid
from hf_quzo.quant.randomness import Stream

CACHE_TILE = 2**17  # weights in a tile whose temporaries stay in a CPU's cache
DEVICE_TILE = 2**23
SMALLEST_SCALE = 2**-14  # for a constant group, which could never be trained at scale 0


@dataclass
class Tally:
    """How many codes were moved, and how many were held back at the end of their range."""

    changed: int = 0
    clamped: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.changed + other.changed, self.clamped + other.clamped)


class Layout(Protocol):
    """A view of one layer's buffers, in which each weight is scale·code − shift for its group of a row.

    It is built from these five attributes, in this order. `scale` and `shift` are None where `data` holds them too.
    Methods take a slice of the matrix's rows, and tensors "by group" have one row for each group in that slice.
    """

    grid: Grid
    shape: tuple[int, int]
    data: Tensor
    scale: Tensor | None
    shift: Tensor | None

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @property
    @abstractmethod
    def takes_int8_activations(self) -> bool: ...

    @property
    @abstractmethod
    def kernel(self) -> Callable[..., Tensor] | None:
        """The integer kernel for these codes on their device, if one is exact and beats float arithmetic there."""

    @abstractmethod
    def read(self, rows: slice) -> Tensor:
        """The codes in fp32, by group."""

    @abstractmethod
    def write(self, rows: slice, levels: Tensor) -> None: ...

    @abstractmethod
    def scale_and_shift(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """By group."""

    @abstractmethod
    def fit_range(self, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        """Make the grid span `values`, if its scales can move: in every group, or in those that `where` marks."""

    @abstractmethod
    def multiply(self, x: Tensor, rows: Tensor | None, int8_activations: bool) -> Tensor:
        """x·Wᵀ. With `rows`, only those rows of x are computed, and the others give zeros."""

    def tiles(self, size: int | None = None) -> Iterator[slice]:
        size = size or (CACHE_TILE if self.data.is_cpu else DEVICE_TILE)
        height = max(1, size // self.shape[1])
        return (slice(top, min(top + height, self.shape[0])) for top in range(0, self.shape[0], height))

    def to_levels(self, rows: slice, values: Tensor) -> Tensor:
        """Where `values` lie on the grid, unrounded and by group."""
        scale, shift = self.scale_and_shift(rows)
        return (values if shift is None else values + shift) / scale

    def dequantize(self, rows: slice | None = None) -> Tensor:
        """The weights of `rows`, or of the whole matrix, in fp32."""
        rows = rows or slice(0, self.shape[0])
        scale, shift = self.scale_and_shift(rows)
        values = self.read(rows).mul_(scale)
        return (values if shift is None else values.sub_(shift)).view(-1, self.shape[1])

    def add(self, rows: slice, change: Tensor, stream: Stream) -> Tally:
        """code ← Q(code + change / scale), where Q rounds without bias. The fp32 `change` is used up."""
        steps, old = change.view(-1, self.group_size).div_(self.scale_and_shift(rows)[0]), self.read(rows)
        wanted = self.grid.round(old, steps, stream.uniform(old.shape))
        self.write(rows, new := wanted.clamp(self.grid.low, self.grid.high))
        return Tally(int((new != old).count_nonzero()), int((new != wanted).count_nonzero()))


def add_to_codes(codes: Layout, change: Callable[[slice], Tensor], stream: Stream) -> Tally:
    """`change` gives the change of some rows, so that the whole of it never exists."""
    return sum((codes.add(rows, change(rows), stream) for rows in codes.tiles()), Tally())


def requantize(codes: Layout, weight: Tensor, stream: Stream) -> None:
    """Store `weight` without bias. A group keeps its grid unless it no longer fits."""
    grid = codes.grid
    for rows in codes.tiles():
        values = weight[rows].reshape(-1, codes.group_size)
        levels = codes.to_levels(rows, values)
        # Half a step of overhang is let through: clamping it loses less than moving every code of the group.
        outside = (levels < grid.low - 0.5) | (levels > grid.high + 0.5)
        codes.fit_range(rows, values, where=outside.any(1, keepdim=True))
        levels = codes.to_levels(rows, values)
        nearest = grid.nearest(levels)
        rounded = grid.round(nearest, levels - nearest, stream.uniform(levels.shape))
        codes.write(rows, rounded.clamp_(grid.low, grid.high))
