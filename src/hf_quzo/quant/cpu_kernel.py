"""Bindings for native/kernels.c, which is optional: it is built at install time where there is a compiler."""

import ctypes
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.layouts.base import Layout

VARIANTS = ("avx2", "avx512", "vnni", "neon", "dotprod", "i8mm")


class _Product(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("x", "rows", "codes", "scale", "shift", "y")] + [
        (name, ctypes.c_int64) for name in ("m", "n", "k", "bits", "group", "threads", "type")
    ]


@functools.cache
def _library() -> Any:
    spec = importlib.util.find_spec("hf_quzo.quant._kernels")
    try:
        return ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:
        return None


def variants() -> tuple[str, ...]:
    """The instruction sets that were built and that this CPU has."""
    ask = getattr(_library(), "instruction_sets", None)
    if ask is None:
        return ()
    ask.restype = ctypes.c_char_p
    return tuple(name for name in VARIANTS if name in ask().decode().split())


def product(variant: str, x: Tensor, codes: Layout, rows: Tensor | None) -> Tensor:
    """Q(x)·Wᵀ in fp32. With `rows`, only those rows are computed and the others are zero."""
    x, data = x.float().contiguous(), codes.data.contiguous()
    scale, shift = (None if part is None else part.float().contiguous() for part in (codes.scale, codes.shift))
    y = (torch.empty if rows is None else torch.zeros)(len(x), codes.shape[0], dtype=torch.float32)
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in (x, rows, data, scale, shift, y)]
    count = len(x if rows is None else rows)
    sizes = (count, *codes.shape, codes.grid.bits, codes.group_size)
    job = _Product(*pointers, *sizes, torch.get_num_threads(), codes.grid.gguf_type)
    if count and getattr(_library(), f"product_{variant}")(ctypes.byref(job)):
        raise MemoryError("Out of memory in a quantized layer. Use a smaller batch.")
    return y


def dequantize(blocks: Tensor, gguf_type: int, shape: tuple[int, int]) -> Tensor:
    blocks, out = blocks.contiguous(), torch.empty(shape, dtype=torch.float32)
    source, target = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (blocks, out))
    _library().dequantize(ctypes.c_int64(gguf_type), source, ctypes.c_int64(out.numel()), target)
    return out


def add_rounded(codes: Tensor, change: Tensor, scale: Tensor, noise: Tensor, offset: float) -> tuple[int, int]:
    """Adds `change` to contiguous int8 `codes` in place. Returns how many changed and how many were clamped."""
    tensors, tally = (codes, change.contiguous(), scale.float().contiguous(), noise), (ctypes.c_int64 * 2)()
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    _library().add_rounded(*pointers, ctypes.c_float(offset), *map(ctypes.c_int64, codes.shape), tally)
    return tally[0], tally[1]


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for 65,536 int8 entries and int16 indices read as unsigned. torch's gather is far slower."""
    library = _library()
    if library is None or index.device.type != "cpu":
        return table.index_select(0, index.flatten().int().bitwise_and_(0xFFFF)).view(index.shape)
    index, out = index.contiguous(), torch.empty(index.shape, dtype=torch.int8)
    library.lookup(*(ctypes.c_void_p(t.data_ptr()) for t in (table, index, out)), ctypes.c_int64(index.numel()))
    return out
