"""Conversions between our layers and optimum-quanto's tensors. quanto's own kernels are never run."""

import dataclasses
from typing import Any

import torch
from optimum.quanto import qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights import WeightQBitsTensor, WeightQBytesTensor
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.layouts.base import SMALLEST_SCALE
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.read_only import ReadOnly

QUANTO_NAMES = {"int8": "qint8", "int4": "qint4", "int2": "qint2", "float8": "qfloat8_e4m3fn"}


class _QuantoView(ReadOnly):
    codes: Codes

    def rebuilt(self) -> Tensor:
        return quanto_view(self.codes)


class _BytesView(_QuantoView, WeightQBytesTensor):
    pass


class _BitsView(_QuantoView, WeightQBitsTensor):
    pass


def quanto_view(codes: Codes) -> Tensor:
    qtype = qtypes[QUANTO_NAMES[codes.grid.name]]
    size = torch.Size(codes.shape)
    stride = (codes.shape[1], 1)
    view: Any
    if codes.grid.affine:
        group = codes.group_size
        packed = PackedTensor(codes.data, qtype.bits, torch.Size((len(codes.scale), group)), (group, 1))
        view = _BitsView(qtype, 0, group if group < size[1] else None, size, stride, packed, codes.scale, codes.shift)
    else:
        view = _BytesView(qtype, 0, size, stride, codes.data.view(qtype.dtype), codes.scale, None)
    view.codes = codes
    return view


def codes_of(module: Any, name: str) -> Codes:
    """The codes of one of quanto's layers, frozen or not, copied out of any device-specific packing."""
    if module.activation_qtype is not None or not isinstance(module, nn.Linear):
        raise QuZOError(
            f"{name} is a quanto layer that hf_quzo cannot train: it quantizes activations or is not linear. Load the "
            "float model and call hf_quzo.quantize(model, weights=..., activations='int8') instead."
        )
    grid = next((GRIDS[ours] for ours, theirs in QUANTO_NAMES.items() if qtypes[theirs] == module.weight_qtype), None)
    if grid is None:
        raise QuZOError(f"{name} has {module.weight_qtype} weights. Quantize to one of: {', '.join(GRIDS)}.")
    if not module.frozen:
        return Codes.from_float(module.weight.detach(), grid)
    weight: Any = module.weight
    if type(weight) not in (WeightQBitsTensor, WeightQBytesTensor):
        weight = weight.weight_qbits_tensor() if grid.affine else weight.weight_qbytes_tensor()
    codes = Codes.empty(grid, (module.out_features, module.in_features), weight.dtype, weight.device)
    codes.scale.copy_(weight._scale.detach())
    if codes.shift is None:
        codes.data.copy_(weight._data.view(codes.data.dtype))
    else:
        shift = weight._shift.detach()
        codes.shift.copy_(shift if shift.is_floating_point() else shift * codes.scale)
        codes.data.copy_(weight._data._data)
    return _revive_constant_groups(codes)


def _revive_constant_groups(codes: Codes) -> Codes:
    """quanto gives a constant group scale 0 and arbitrary codes, which no update could move."""
    dead = codes.scale == 0
    if not dead.any():
        return codes
    rows = slice(0, codes.shape[0])
    codes.write(rows, codes.read(rows).masked_fill_(dead, 0))
    return dataclasses.replace(codes, scale=codes.scale.masked_fill(dead, SMALLEST_SCALE))
