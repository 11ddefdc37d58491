"""`Layout`: what rounding, merging and multiplying need of a stored weight matrix."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from hf_quzo.quant import matmul
from hf_quzo.quant.kernels.select import Kernel
from hf_quzo.quant.matrix import Factors, Matrix
from hf_quzo.quant.randomness import Stream

SMALLEST_SCALE = 2**-14  # for a constant group, which could never be trained at scale 0


@dataclass
class RoundingStats:
    """How many codes were moved, and how many were held back at the end of their range."""

    changed: int = 0
    clamped: int = 0

    def __add__(self, other: "RoundingStats") -> "RoundingStats":
        return RoundingStats(self.changed + other.changed, self.clamped + other.clamped)


class Layout(Matrix, Protocol):
    """A matrix whose codes can move, in which each weight is scale·code − shift for its group of a row.

    Methods take a slice of the matrix's rows, and tensors "by group" have one row for each group in that slice.
    """

    @property
    @abstractmethod
    def takes_int8_activations(self) -> bool: ...

    @property
    @abstractmethod
    def kernel(self) -> Kernel | None:
        """The integer kernel for these codes on their device, if one is exact and beats float arithmetic there."""

    @abstractmethod
    def read(self, rows: slice) -> Tensor:
        """The codes in fp32, by group."""

    @abstractmethod
    def write(self, rows: slice, levels: Tensor) -> None:
        """Store codes that lie on the grid, by group."""

    @abstractmethod
    def scale_and_shift(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """By group."""

    @abstractmethod
    def widen(self, rows: slice, values: Tensor) -> None:
        """Give a wider range to the groups whose `values` no longer fit. Their codes must then be written anew."""

    def multiply(
        self, x: Tensor, rows: Tensor | None, int8_activations: bool, factors: Factors | None = None
    ) -> Tensor:
        """x·Wᵀ, with any `factors` added to W. With `rows`, only those rows of the result are meaningful."""
        if int8_activations:
            return matmul.int8_product(x, self, rows, factors)
        return matmul.add_low_rank(x, matmul.float_product(x, self, rows), factors)

    def to_levels(self, rows: slice, values: Tensor) -> Tensor:
        """Where `values` lie on the grid, unrounded and by group."""
        scale, shift = self.scale_and_shift(rows)
        return (values if shift is None else values + shift) / scale

    def dequantize(self, rows: slice | None = None) -> Tensor:
        rows = rows or slice(0, self.shape[0])
        scale, shift = self.scale_and_shift(rows)
        values = self.read(rows).mul_(scale)
        if shift is not None:
            values.sub_(shift)
        return values.view(-1, self.shape[1])

    def add(self, rows: slice, change: Tensor, stream: Stream) -> RoundingStats:
        """code ← Q(code + change / scale), where Q rounds without bias. The fp32 `change` is used up."""
        scale, _ = self.scale_and_shift(rows)
        steps = change.view(-1, self.group_size).div_(scale)
        old = self.read(rows)
        wanted = self.grid.round(old, steps, stream.uniform(old.shape))
        new = wanted.clamp(self.grid.low, self.grid.high)
        self.write(rows, new)
        return RoundingStats(int((new != old).count_nonzero()), int((new != wanted).count_nonzero()))


def add_to_codes(codes: Layout, change: Callable[[slice], Tensor], stream: Stream) -> RoundingStats:
    """`change` gives the change of some rows, so that the whole of it never exists."""
    return sum((codes.add(rows, change(rows), stream) for rows in codes.tiles()), RoundingStats())
