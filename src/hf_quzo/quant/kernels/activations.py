"""How the integer kernels round their inputs."""

import torch
from torch import Tensor

BLOCK = 32  # activations that share a scale; one scale for a whole token lets its outliers erase the rest


def round_activations(x: Tensor) -> Tensor:
    """The values that the integer kernels see."""
    levels, steps = activation_levels(x)
    return levels.mul_(steps).view(x.shape)


def activation_levels(x: Tensor) -> tuple[Tensor, Tensor]:
    """One row for each block, and what a level is worth in it.

    A block's scale also covers the sum of each adjacent pair. That costs about a quarter of a bit, and it keeps the
    byte multiplication of x86 CPUs without VNNI from saturating.
    """
    blocks = x.float().reshape(-1, BLOCK)
    pairs = blocks[:, ::2] + blocks[:, 1::2]
    peak = blocks.abs().amax(1, keepdim=True).maximum(pairs.abs_().amax(1, keepdim=True))
    inverse = torch.full_like(peak, 127).div_(peak).where(peak > 1e-30, 0)
    return (blocks * inverse).round_(), peak / 127
