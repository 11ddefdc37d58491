"""Unbiased stochastic rounding, as pure functions of a value and uniform noise in [0, 1)."""

import torch
from torch import Tensor

FLOAT8_MAX = 448.0


def round_integer(value: Tensor, noise: Tensor) -> Tensor:
    """Round up with probability equal to the fractional part, so that E[result] = value."""
    return (value + noise).floor_()


def round_float8(value: Tensor, noise: Tensor) -> Tensor:
    """Round to one of the two neighbours on the e4m3 grid, whose spacing doubles at each power of two."""
    exponent = torch.frexp(value).exponent.clamp_(min=-5)  # below 2**-6 the grid is even
    spacing = torch.exp2(exponent.float().sub_(4))
    steps = value / spacing
    below = steps.floor()
    # Adding the noise to the fraction alone keeps a value on the grid exactly where it is.
    return below.add_(round_integer(steps.sub_(below), noise)).mul_(spacing)
