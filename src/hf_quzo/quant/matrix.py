"""`Matrix`: what a kernel or a tiled product needs of stored weights."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from hf_quzo.quant.grids import Grid

CACHE_TILE = 2**17  # weights in a tile whose temporaries stay in a CPU's cache
DEVICE_TILE = 2**23
Factors = tuple[Tensor, Tensor]  # left (outputs, rank) and right (rank, inputs), whose product is added to a matrix


class Matrix(Protocol):
    """A view of one layer's buffers.

    It is built from these five attributes, in this order. `scale` and `shift` are None where `data` holds them too.
    """

    grid: Grid
    shape: tuple[int, int]
    data: Tensor
    scale: Tensor | None
    shift: Tensor | None

    @property
    @abstractmethod
    def group_size(self) -> int:
        """How many weights of a row share a scale."""

    @abstractmethod
    def dequantize(self, rows: slice | None = None) -> Tensor:
        """The weights of `rows`, or of the whole matrix, in fp32."""

    def tiles(self, size: int | None = None) -> Iterator[slice]:
        """Slices of the rows, with about `size` weights in each."""
        size = size or (CACHE_TILE if self.data.is_cpu else DEVICE_TILE)
        count, width = self.shape
        height = max(1, size // width)
        return (slice(top, min(top + height, count)) for top in range(0, count, height))
