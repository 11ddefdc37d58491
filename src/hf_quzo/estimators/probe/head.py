"""Updates a new task head, whose gradient is exact."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hf_quzo.estimators.probe.solving import TINY, ridge
from hf_quzo.estimators.targets import LowRank, Target

SHARE = 0.3  # of the learning rate
DAMPING = 0.03
REMEMBERED = 256
LONGEST_INNER_STEP = 0.1  # relative to a hidden layer's output


def head_changes(
    targets: list[Target],
    inputs: Tensor,
    gradients: Tensor,
    last: bool,
    step: float,
    rate: float,
    state: dict[str, Any],
) -> Iterator[tuple[Target, LowRank]]:
    """One linear layer's weight and bias. `step` is the rate times the loss.

    Recent inputs are spared, as in recursive least squares: pooled features differ too little to learn them otherwise.
    """
    key, size = f"inputs of {targets[0].name}", inputs.square().mean().sqrt()
    known = torch.cat([inputs, state[key].to(inputs)]) if key in state else inputs
    state[key] = known[:REMEMBERED].cpu()
    has_bias = any(len(target.shape) == 1 for target in targets)
    known = torch.cat([known, (size * has_bias).expand(len(known), 1)], 1)
    directions, _ = ridge(known, len(inputs), DAMPING, centring=1.0)
    change = gradients * (-SHARE * step / (float(gradients.square().sum()) + TINY))
    if not last:
        outputs = inputs @ targets[0].module.weight.float().T  # type: ignore[operator]
        change *= min(1.0, LONGEST_INNER_STEP * rate * float(outputs.norm() / (change.norm() + TINY)))
    for target in targets:
        yield target, LowRank(change.T, directions[:, :-1] if len(target.shape) == 2 else directions[:, -1:] * size)
