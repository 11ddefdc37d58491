"""Bindings for native/kernels.c, which is optional: it is built at install time where there is a compiler."""

import ctypes
import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.kernels.activations import BLOCK
from hf_quzo.quant.matrix import Factors, Matrix

VARIANTS = ("avx2", "avxvnni", "avx512", "vnni", "neon", "dotprod", "i8mm")
STRIP = 8  # rows that a product in float reads at once
_LANES = {"neon": 4, "avx2": 8, "avx512": 16}


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "scale", "shift")),
        *((name, ctypes.c_int64) for name in ("n", "k", "bits", "group", "type")),
    )


class _Product(_Matrix):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "rows", "y", "left", "right")),
        *((name, ctypes.c_int64) for name in ("rank", "m", "transposed", "threads")),
    )


class _Dequantizing(_Matrix):
    _fields_ = (("out", ctypes.c_void_p), ("threads", ctypes.c_int64))


@functools.cache
def _library() -> Any:
    spec = importlib.util.find_spec("hf_quzo.quant._kernels")
    if spec is None or spec.origin is None:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError:
        return None
    # Only Windows does not look for a name in the libraries that the given one depends on.
    torch_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    library.use_threads(torch_library.torch_parallel_for)
    return library


def variants() -> tuple[str, ...]:
    """The instruction sets that were built and that this CPU has."""
    return _variants_of(_library())


@functools.cache
def _variants_of(library: Any) -> tuple[str, ...]:
    ask = getattr(library, "instruction_sets", None)
    if ask is None:
        return ()
    ask.restype = ctypes.c_char_p
    present = ask().decode().split()
    return tuple(name for name in VARIANTS if name in present)


def lanes() -> list[int]:
    """The widths of this CPU's vectors, in floats, from the narrowest."""
    return [_LANES[name] for name in variants() if name in _LANES]


def run(name: str, job: ctypes.Structure) -> None:
    if getattr(_library(), name)(ctypes.byref(job)):
        raise MemoryError("Out of memory in a kernel. Use a smaller batch.")


def apply(function: Any, *operands: Any) -> Tensor:
    """An autograd function, whose context is None without a gradient: `apply` takes longer than a token's sums."""
    return function.apply(*operands) if torch.is_grad_enabled() else function.forward(None, *operands)


def product(
    variant: str,
    x: Tensor,
    codes: Matrix,
    rows: Tensor | None,
    transposed: bool = False,
    factors: Factors | None = None,
) -> Tensor:
    """Q(x)·Wᵀ in fp32. With `rows`, only those rows are computed and the others are zero.

    If `transposed`, it is Q(x)·W, for which W is rounded to 8 bits on the way. `factors` are added to W, in fp32.
    """
    inputs, outputs = codes.shape if transposed else codes.shape[::-1]
    if x.shape[1] != inputs:
        raise ValueError(f"A quantized layer with {inputs} inputs was given {x.shape[1]}.")
    if inputs % BLOCK:
        x = torch.nn.functional.pad(x, (0, -inputs % BLOCK))
    x = x.float().contiguous()
    allocate = torch.empty if rows is None else torch.zeros
    y = allocate(x.shape[0], outputs, dtype=torch.float32)
    count = (x if rows is None else rows).shape[0]
    stored = _stored(codes)
    left, right = (None, None) if factors is None else _padded(factors, transposed)
    rank = 0 if right is None else right.shape[0]
    operands = addresses(x, rows, y, left, right)
    job = _Product(*addresses(*stored), *_sizes(codes), *operands, rank, count, transposed, torch.get_num_threads())
    if count:
        run(f"product_{variant}", job)
    return y


def dequantize(codes: Matrix) -> Tensor:
    out = torch.empty(codes.shape, dtype=torch.float32)
    stored = _stored(codes)
    run("dequantize", _Dequantizing(*addresses(*stored), *_sizes(codes), out.data_ptr(), torch.get_num_threads()))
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


def _stored(codes: Matrix) -> tuple[Tensor | None, ...]:
    scale = None if codes.scale is None else codes.scale.float().contiguous()
    shift = None if codes.shift is None else codes.shift.float().contiguous()
    return codes.data.contiguous(), scale, shift


def _sizes(codes: Matrix) -> tuple[int, ...]:
    return *codes.shape, codes.grid.bits, codes.group_size, codes.grid.gguf_type


def _padded(factors: Factors, transposed: bool) -> Factors:
    """The one on the outputs' side and the one on the inputs', in whole strips and blocks."""
    left, right = (factors[1].T, factors[0].T) if transposed else factors
    rank, inputs = right.shape
    if rank % STRIP or inputs % BLOCK:
        left = torch.nn.functional.pad(left, (0, -rank % STRIP))
        right = torch.nn.functional.pad(right, (0, -inputs % BLOCK, 0, -rank % STRIP))
    return left.float().contiguous(), right.float().contiguous()


def addresses(*tensors: Tensor | None) -> list[int | None]:
    """The caller keeps the tensors alive."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _pointers(*tensors: Tensor | None) -> list[ctypes.c_void_p]:
    return [*map(ctypes.c_void_p, addresses(*tensors))]
