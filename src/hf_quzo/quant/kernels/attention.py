"""Attention on a CPU, for tokens of several sequences that lie in one row, with no mask and no copies of keys."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_quzo.quant.kernels import cpu

_OPERANDS = ("query", "key", "value", "out", "normalisers", "d_out", "d_query", "d_key", "d_value")


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("token_step", ctypes.c_int64), ("head_step", ctypes.c_int64))


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, _Heads) for name in _OPERANDS),
        *((name, ctypes.c_void_p) for name in ("sequences", "tokens")),
        *((name, ctypes.c_int64) for name in ("count", "longest", "key_heads", "group", "size", "window")),
        *((name, ctypes.c_int64) for name in ("halved", "threads")),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int64) for name in ("shares", "has_failed")),
    )


@dataclass
class Sequences:
    """Which keys each query sees. Each sequence has the next queries in turn, and they are those of its last tokens."""

    tokens: Tensor  # the keys of one sequence after the other, by their indices
    table: Tensor  # for each: where it starts in `tokens`, its length, its first query and its number of queries
    longest: int
    is_causal: bool

    @classmethod
    def of(cls, tokens: Tensor, lengths: Tensor, queries: Tensor, is_causal: bool = True) -> "Sequences":
        table = torch.stack([lengths.cumsum(0) - lengths, lengths, queries.cumsum(0) - queries, queries], 1)
        return cls(tokens.contiguous(), table, int(lengths.max()), is_causal)


def can_attend(query: Tensor, value: Tensor) -> bool:
    is_usual = query.shape[-1] == value.shape[-1] and query.shape[-1] % 4 == 0 and query.dtype != torch.float64
    return is_usual and query.is_cpu and bool(cpu.lanes())


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None) -> Tensor:
    """Computes in fp32, and passes a gradient. It never forms the scores of more than a few queries.

    Args:
        query: As (tokens, heads, head size), like the result.
        key: Likewise. Several heads of queries may share one.
        value: Likewise. Without a gradient, keys and values in float16 are read as they are.
        sequences: Which tokens belong together.
        scale: Of the scores.
        window: In causal attention, the most tokens that a query sees.
    """
    reach = (window or sequences.longest) if sequences.is_causal else 0
    if torch.is_grad_enabled() or not key.dtype == value.dtype == torch.float16 or not _are_words(key, value):
        key = _readable(key)
        value = _readable(value)
    return cpu.apply(_Attend, _readable(query), key, value, sequences, scale, reach).to(query.dtype)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        out = query.new_empty(query.shape)
        operands = (query, key, value, out, query.new_empty(*query.shape[:2], 2))
        _run(operands, *settings)
        if ctx is not None:
            ctx.save_for_backward(*operands)
            ctx.settings = settings
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        gradients = [part.new_zeros(part.shape) for part in operands[:3]]
        _run((*operands, _readable(gradient), *gradients), *ctx.settings)
        return *gradients, None, None, None


def _readable(heads: Tensor) -> Tensor:
    return heads.float() if heads.stride(2) == 1 else heads.float().contiguous()


def _are_words(*halves: Tensor) -> bool:
    """Whether their heads lie whole floats apart, as the kernel counts."""
    return all(part.stride(2) == 1 and part.stride(0) % 2 == part.stride(1) % 2 == 0 for part in halves)


def _heads(part: Tensor) -> _Heads:
    token_step, head_step, _ = part.stride()
    per_float = 4 // part.itemsize
    return _Heads(part.data_ptr(), token_step // per_float, head_step // per_float)


def _run(operands: tuple[Tensor, ...], sequences: Sequences, scale: float, window: int) -> None:
    query, key = operands[:2]
    job = _Attention(
        *map(_heads, operands),
        sequences=sequences.table.data_ptr(),
        tokens=sequences.tokens.data_ptr(),
        count=sequences.table.shape[0],
        longest=sequences.longest,
        key_heads=key.shape[1],
        group=query.shape[1] // key.shape[1],
        size=query.shape[2],
        window=window,
        halved=key.itemsize == 2,
        threads=torch.get_num_threads(),
        scale=scale,
    )
    cpu.run(f"attend_{cpu.lanes()[-1]}", job)
