"""Learns, from the copies of all steps so far, how a change in the residual stream reaches the last block.

One step's copies are fewer than the unknowns. Their mean effect changes slowly, though, so it is worth remembering.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.solving import clipped


@dataclass
class Stretch:
    """Layers that write to the residual stream with one ξ, in one step."""

    signs: Tensor  # ξ: (copies, features)
    size: float  # the sum of their perturbations' sizes, over ε
    direct: float  # how much of that reaches the last block unchanged


def is_known(state: dict[str, Any], config: ProbeConfig) -> bool:
    """Whether enough copies have been seen for fewer to keep up with the changes."""
    unknowns = sum(map(len, state.get("jacobians", {}).values()))
    return 0 < config.known_after * unknowns <= state.get("jacobian_copies", 0)


def learn(state: dict[str, Any], responses: Tensor, stretches: dict[str, Stretch], config: ProbeConfig) -> None:
    """Fit r = Σ ξ·(direct + size·K) over the stretches, by a running mean: K += ξᵀ(r − fitted r) / (size·copies).

    What is already explained adds no noise. K starts at 0, and counts as so many copies that early noise stays small.
    """
    known, error = state.get("jacobians", {}), clipped(responses, config.largest_response).flatten(0, 1)
    square = 2 * error.shape[1:]
    known = {name: known[name].to(error.device) if name in known else error.new_zeros(square) for name in stretches}
    for name, stretch in stretches.items():
        error.addmm_(stretch.signs, known[name], alpha=-stretch.size).sub_(stretch.signs, alpha=stretch.direct)
    unknowns = len(stretches) * error.shape[1]
    seen = min(state.get("jacobian_copies", 0), round(config.jacobian_memory * unknowns)) + len(error)
    for name, stretch in stretches.items():
        known[name].addmm_(stretch.signs.T, error, alpha=1 / (stretch.size * (seen + config.jacobian_prior * unknowns)))
    state.update(jacobians=known, jacobian_copies=seen)
