"""Updates a new task head, whose gradient is exact."""

from collections.abc import Iterator
from typing import Any

import torch

from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.measure import HeadSample
from hf_quzo.estimators.probe.solving import TINY, joined, ridge
from hf_quzo.estimators.targets import LowRank, Target


def head_changes(
    targets: list[Target],
    samples: list[HeadSample],
    last: bool,
    decrease: float,
    rate: float,
    state: dict[str, Any],
    config: ProbeConfig,
) -> Iterator[tuple[Target, LowRank]]:
    """One linear layer's weight and bias: ΔW = −(weight · decrease / ‖g‖²)·gᵀV, with V from `ridge`.

    Recent inputs are anchors, as in recursive least squares: pooled features differ too little to be learnt otherwise.
    """
    inputs = joined([sample.inputs for sample in samples], targets[0].device)
    gradients = joined([sample.gradients for sample in samples], targets[0].device)
    if not len(inputs):
        return
    key, size = f"inputs of {targets[0].name}", inputs.square().mean().sqrt()
    known = torch.cat([inputs, state[key].to(inputs)]) if key in state else inputs
    state[key] = known[: config.head_memory].cpu()
    has_bias = any(len(target.shape) == 1 for target in targets)
    known = torch.cat([known, (size * has_bias).expand(len(known), 1)], 1)
    directions, _ = ridge(known, len(inputs), config.head_damping, 1.0, config.longest_input)
    change = gradients * (-config.head_weight * decrease / (float(gradients.square().sum()) + TINY))
    if not last:
        outputs = inputs @ targets[0].module.weight.float().T  # type: ignore[operator]
        change *= min(1.0, config.longest_head_step * rate * float(outputs.norm() / (change.norm() + TINY)))
    for target in targets:
        yield target, LowRank(change.T, directions[:, :-1] if len(target.shape) == 2 else directions[:, -1:] * size)
