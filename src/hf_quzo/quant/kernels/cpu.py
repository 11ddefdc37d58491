"""Bindings for native/kernels.c, which is optional: it is built at install time where there is a compiler."""

import ctypes
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.matrix import Matrix

VARIANTS = ("avx2", "avx512", "vnni", "neon", "dotprod", "i8mm")


class _Product(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "rows", "codes", "scale", "shift", "y")),
        *((name, ctypes.c_int64) for name in ("m", "n", "k", "bits", "group", "threads", "type")),
    )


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
    present = ask().decode().split()
    return tuple(name for name in VARIANTS if name in present)


def product(variant: str, x: Tensor, codes: Matrix, rows: Tensor | None) -> Tensor:
    """Q(x)·Wᵀ in fp32. With `rows`, only those rows are computed and the others are zero."""
    x = x.float().contiguous()
    data = codes.data.contiguous()
    scale = None if codes.scale is None else codes.scale.float().contiguous()
    shift = None if codes.shift is None else codes.shift.float().contiguous()
    allocate = torch.empty if rows is None else torch.zeros
    y = allocate(len(x), codes.shape[0], dtype=torch.float32)
    count = len(x if rows is None else rows)
    sizes = (count, *codes.shape, codes.grid.bits, codes.group_size)
    job = _Product(*_pointers(x, rows, data, scale, shift, y), *sizes, torch.get_num_threads(), codes.grid.gguf_type)
    if count and getattr(_library(), f"product_{variant}")(ctypes.byref(job)):
        raise MemoryError("Out of memory in a quantized layer. Use a smaller batch.")
    return y


def dequantize(blocks: Tensor, gguf_type: int, shape: tuple[int, int]) -> Tensor:
    blocks = blocks.contiguous()
    out = torch.empty(shape, dtype=torch.float32)
    source, target = _pointers(blocks, out)
    _library().dequantize(ctypes.c_int64(gguf_type), source, ctypes.c_int64(out.numel()), target)
    return out


def dequantize_by_codebook(blocks: Tensor, gguf_type: int, shape: tuple[int, int], codebook: Tensor) -> Tensor:
    """For the IQ2 and IQ3 types, whose blocks have 256 weights."""
    blocks = blocks.contiguous()
    out = torch.empty(shape, dtype=torch.float32)
    source, entries, target = _pointers(blocks, codebook, out)
    sizes = map(ctypes.c_int64, (out.numel() // 256, blocks.shape[1] * 256 // shape[1]))
    _library().dequantize_by_codebook(ctypes.c_int64(gguf_type), source, *sizes, entries, target)
    return out


def add_rounded(codes: Tensor, change: Tensor, scale: Tensor, noise: Tensor, offset: float) -> tuple[int, int]:
    """Adds `change` to contiguous int8 `codes` in place. Returns how many changed and how many were clamped."""
    change = change.contiguous()
    scale = scale.float().contiguous()
    counts = (ctypes.c_int64 * 2)()
    shape = map(ctypes.c_int64, codes.shape)
    _library().add_rounded(*_pointers(codes, change, scale, noise), ctypes.c_float(offset), *shape, counts)
    return counts[0], counts[1]


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for 65,536 int8 entries and int16 indices read as unsigned. torch's gather is far slower."""
    library = _library()
    if library is None or index.device.type != "cpu":
        return table.index_select(0, index.flatten().int().bitwise_and_(0xFFFF)).view(index.shape)
    index = index.contiguous()
    out = torch.empty(index.shape, dtype=torch.int8)
    library.lookup(*_pointers(table, index, out), ctypes.c_int64(index.numel()))
    return out


def _pointers(*tensors: Tensor | None) -> list[ctypes.c_void_p]:
    """The caller keeps the tensors alive."""
    return [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
