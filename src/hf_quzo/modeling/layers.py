"""Turns single layers from float to codes and back, and sets the numerics of a model's layers."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.fusing import fuse
from hf_quzo.modeling.quantization_record import check_activations
from hf_quzo.quant import matmul
from hf_quzo.quant.frozen import FrozenLinear
from hf_quzo.quant.grids import Grid
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.linear import QuantLinear, quantized_layers

NARROWEST_INT8_INPUT = 256  # below this, rounding the activations costs about what it saves


def as_rows(layer: nn.Module, weight: Tensor) -> Tensor:
    """`weight` with one row for each output. GPT-2's Conv1D stores the transpose."""
    return weight.T if isinstance(layer, Conv1D) else weight


def quantize_layer(layer: nn.Linear, grid: Grid, weight: Tensor | None = None) -> QuantLinear:
    weight = layer.weight if weight is None else weight
    return QuantLinear(Codes.from_float(as_rows(layer, weight.detach()), grid), layer.bias)


def float_layer(layer: QuantLinear | FrozenLinear, dtype: torch.dtype | None = None) -> nn.Linear:
    """An independent float copy."""
    dtype = dtype or (layer.dtype if isinstance(layer, QuantLinear) else layer.anchor.dtype)
    result = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    result.weight = nn.Parameter(layer.dequantize().to(dtype))
    if layer.bias is not None:
        result.bias = nn.Parameter(layer.bias.detach().to(dtype, copy=True))
    return result


def set_activations(model: nn.Module, activations: str | None) -> str:
    """Give every quantized layer int8 or float activations, and return which. "auto" takes int8 where it is faster."""
    activations = check_activations(activations)
    layers = list(quantized_layers(model).values())
    eligible = [layer for layer in layers if layer.matrix.takes_int8_activations]
    if activations == "int8" and not eligible:
        raise QuZOError(
            f"int8 activations need int8, int4 or int2 weights and layer widths that are multiples of {matmul.BLOCK}. "
            "Use activations='float' or another weight type."
        )
    is_wide = bool(eligible) and all(layer.in_features >= NARROWEST_INT8_INPUT for layer in eligible)
    for layer in layers:
        layer.int8_activations = activations == "int8"
        layer.follows_device = activations == "auto" and is_wide
        layer.choose_activations()
    if not any(layer.int8_activations for layer in layers):
        return "float"
    fuse(model)  # with float activations, a model computes just as transformers' does
    return "int8"
