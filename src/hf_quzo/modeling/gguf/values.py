"""A file's tensors as torch has them."""

import math

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import MappedFiles, Stored
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.layouts.frozen import frozen_grids, stored_blocks


def check_readable(stored: Stored) -> None:
    if stored.type.name not in BLOCK_GRIDS and stored.type.name not in frozen_grids():
        raise QuZOError(f"{stored.path} has a tensor of the type {stored.type.name}, which cannot be read.")


def read_blocks(stored: Stored, row_order: Tensor | None = None, files: MappedFiles | None = None) -> Blocks:
    """As a matrix, with all dimensions but the last taken for its rows. Given `files`, it is copied only to reorder."""
    check_readable(stored)
    data = torch.from_numpy(stored.read() if files is None or row_order is not None else files.view(stored))
    shape = (math.prod(stored.shape[:-1]), stored.shape[-1])
    return stored_blocks(stored.type.name, shape, data if row_order is None else data[row_order])


def read_floats(stored: Stored) -> Tensor:
    return read_blocks(stored).dequantize().view(stored.shape)
