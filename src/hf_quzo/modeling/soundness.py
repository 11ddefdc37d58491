"""Refuses weights that are no numbers. A model that holds one still answers, with nonsense."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.quant.frozen import QuantTable
from hf_quzo.quant.layouts.blocks import Blocks
from hf_quzo.quant.linear import QuantLinear

_TILE = 2**22


@torch.no_grad()
def check_finite(model: nn.Module, source: str) -> None:
    for name, tensor in _numbers(model):
        if tensor.is_meta or not tensor.is_floating_point() or not tensor.numel():
            continue
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise QuZOError(
                f"{source} is damaged: {name} holds a value that is no number. Copy, download or convert it again."
            )


def _numbers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, and the floats among the codes. Other buffers may hold infinity on purpose, as masks do."""
    yield from model.named_parameters()
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantLinear | QuantTable):
            continue
        yield from layer.named_buffers(name, recurse=False)
        codes = layer.matrix
        for rows in codes.tiles(_TILE):
            if isinstance(codes, Blocks):
                yield from ((name, part) for part in codes.floats(rows))
            elif codes.grid.name == "float8":
                yield name, codes.dequantize(rows)
