"""Adam, as a function of a gradient and its running moments."""

import torch
from torch import Tensor

MOMENTUM = 0.9
SQUARE_MEMORY = 0.99
EPSILON = 1e-15


def adam_direction(gradient: Tensor, moments: dict[str, Tensor], name: str, step: int) -> Tensor:
    """m̂ / (√v̂ + ε), whose entries are about 1 at most.

    Args:
        gradient: Of one tensor.
        moments: m and v, stacked, for each tensor. Those of `name` are updated.
        name: The tensor's.
        step: The number of this update, from 1.
    """
    if name not in moments:
        moments[name] = gradient.new_zeros(2, *gradient.shape)
    moments[name] = moments[name].to(gradient.device)
    mean, square = moments[name]
    mean.lerp_(gradient, 1 - MOMENTUM)
    square.lerp_(gradient.square(), 1 - SQUARE_MEMORY)
    size = torch.sqrt(square / (1 - SQUARE_MEMORY**step)).add_(EPSILON)
    return mean / (1 - MOMENTUM**step) / size
