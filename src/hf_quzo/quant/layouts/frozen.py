"""GGUF's other types, whose codes cannot move one at a time. They stay packed, and are read a tile at a time."""

import functools
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.quant.grids import Grid
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks

CODEBOOK_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class FrozenBlocks(Blocks):
    takes_int8_activations = False
    kernel = None

    @property
    def group_size(self) -> int:
        return self.shape[1]

    def dequantize(self, rows: slice | None = None) -> Tensor:
        data = self.data[rows or slice(None)]
        if self.grid.name in _FLOATS:
            return data.view(_FLOATS[self.grid.name]).to(torch.float32, copy=True)
        if self.grid.name in CODEBOOK_TYPES and cpu.variants():
            shape = (len(data), self.shape[1])
            weights = cpu.dequantize_by_codebook(data.cpu(), self.grid.gguf_type, shape, _codebook(self.grid.name))
            return weights.to(data.device)
        import gguf

        values = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[self.grid.name])
        return torch.from_numpy(values).to(data.device)

    def floats(self, rows: slice) -> Iterator[Tensor]:
        yield self.dequantize(rows)

    @property
    def format(self) -> NoReturn:
        raise QuZOError(f"A tensor of the type {self.grid.name} cannot be changed in place. Tune a LoRA adapter on it.")


@functools.cache
def _codebook(kind: str) -> Tensor:
    import gguf

    quantizer = getattr(gguf.quants, kind)
    quantizer.init_grid()
    return torch.tensor(quantizer.grid, dtype=torch.float32).flatten()


@functools.cache
def frozen_grids() -> dict[str, Grid]:
    """The types that the `gguf` package can read, and that we cannot tune."""
    import gguf

    kinds = [gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits]
    grids = {}
    for kind in kinds:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if kind.name not in BLOCK_GRIDS:
            grids[kind.name] = Grid(kind.name, 8 * size // weights, 0, 0, int(kind))
    return grids


def stored_blocks(kind: str, shape: tuple[int, int], data: Tensor) -> Blocks:
    """The layout for a tensor of any of GGUF's types that can be read."""
    if kind in BLOCK_GRIDS:
        return Blocks(BLOCK_GRIDS[kind], shape, data)
    return FrozenBlocks(frozen_grids()[kind], shape, data)
