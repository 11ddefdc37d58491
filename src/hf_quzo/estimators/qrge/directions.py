"""Gaussian directions rounded stochastically to a few bits, drawn without ever making the Gaussians."""

import functools

import torch
from torch import Tensor

from hf_quzo.estimators.targets import Dense
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.randomness import Stream

ENTRIES = 2**16
DRAWN_AT_ONCE = 2**20
_GOLDEN_STEPS = (0.7548776662466927, 0.5698402909980532)  # fill the unit square evenly


@functools.cache
def rounding_tables(bits: int, device: torch.device) -> tuple[Tensor, float]:
    """The joint distribution of a standard normal's two independent roundings, as (2, 65536) codes and their scale."""
    index = torch.arange(ENTRIES // 2, dtype=torch.float64)
    normal = torch.special.ndtri(0.5 + (index + 0.5) / ENTRIES)
    largest_code = 2 ** (bits - 1) - 1
    scale = float(normal[-1]) / largest_code
    noise = (index * torch.tensor(_GOLDEN_STEPS, dtype=torch.float64)[:, None]).frac()
    positive = (normal / scale + noise).floor().clamp(max=largest_code).to(torch.int8)
    return torch.cat([positive, -positive], 1).to(device), scale


def low_bit_normal(stream: Stream, shape: tuple[int, ...], bits: int, rounding: int) -> Dense:
    """Q(u) for a Gaussian u.

    Args:
        stream: Stands for u: the same stream gives a rounding of the same u.
        shape: Of u.
        bits: Of each code, from 2 to 8.
        rounding: 0 or 1, for one of two independent roundings.
    """
    tables, scale = rounding_tables(bits, stream.device)
    values = torch.empty(shape, dtype=torch.int8, device=stream.device)
    for part in values.view(-1).split(DRAWN_AT_ONCE):
        part.copy_(cpu.lookup(tables[rounding], stream.bits(part.shape, torch.int16)))
    return Dense(values, scale)
