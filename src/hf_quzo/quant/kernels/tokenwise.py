"""RMS norm, rotary embedding and the gated activation on a CPU, each in one sweep where torch makes up to six."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_quzo.quant.kernels import cpu

VECTOR = 8  # floats


class _Tokenwise(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "other", "third", "out", "second_out")),
        *((name, ctypes.c_int64) for name in ("rows", "width", "heads", "threads")),
        ("epsilon", ctypes.c_float),
    )


def suits(x: Tensor, other: Tensor, vectors: int = 1) -> bool:
    """Whether the kernels take these operands, whose width must be a multiple of so many vectors."""
    is_usual = x.is_cpu and other.is_cpu and x.dtype == other.dtype == torch.float32 and bool(cpu.variants())
    return is_usual and x.shape[-1] == other.shape[-1] and x.shape[-1] % (vectors * VECTOR) == 0


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return cpu.apply(_Normalise, x.contiguous(), gain.contiguous(), epsilon)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """SiLU(gate) · up, for operands of one shape."""
    return cpu.apply(_Gate, gate.contiguous(), up.contiguous())


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """For x as (rows, tokens, heads, head size). The angles are (rows or 1, tokens, head size), and get no gradient."""
    shape = (*x.shape[:2], x.shape[3])
    if cos.shape != shape or sin.shape != shape:
        cos = cos.expand(shape)
        sin = sin.expand(shape)
    return cpu.apply(_Rotate, x.contiguous(), cos.contiguous(), sin.contiguous())


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        inverses = x.new_empty(*x.shape[:-1], 1)
        if ctx is not None:
            ctx.save_for_backward(x, gain, inverses)
        return _run("normalise", x, gain, None, inverses, epsilon=epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverses = ctx.saved_tensors
        d_gain = (gradient * x * inverses).sum_to_size(gain.shape) if ctx.needs_input_grad[1] else None
        return _run("normalise_backward", x, gain, gradient.contiguous(), inverses), d_gain, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        if ctx is not None:
            ctx.save_for_backward(gate, up)
        return _run("gate", gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_up = torch.empty_like(up)
        return _run("gate_backward", gate, up, gradient.contiguous(), d_up), d_up


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx is not None:
            ctx.save_for_backward(cos, sin)
        return _run("rotate", x, cos, sin, heads=x.shape[2])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _run("rotate_backward", gradient.contiguous(), cos, sin, heads=gradient.shape[2]), None, None


def _run(
    name: str,
    x: Tensor,
    other: Tensor,
    third: Tensor | None = None,
    second_out: Tensor | None = None,
    heads: int = 1,
    epsilon: float = 0.0,
) -> Tensor:
    out = torch.empty_like(x)
    width = heads * x.shape[-1]
    addresses = cpu.addresses(x, other, third, out, second_out)
    cpu.run(name, _Tokenwise(*addresses, x.numel() // width, width, heads, torch.get_num_threads(), epsilon))
    return out
