"""From observations to changes of weights: estimate the gradient at each layer's output, and solve for ΔW."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.measure import Observation
from hf_quzo.estimators.targets import LowRank, Target


@dataclass
class Estimates:
    """The three estimates, each already scaled to the step that it should make."""

    own: Tensor  # (tokens, copies): how much of each copy's ξ a token takes
    pooled: Tensor  # the same
    direct: Tensor  # (tokens, features): a token's step along the residual stream, for a direct path of 1
    directions: float  # the effective rank of the tokens' gradients


@dataclass
class Layer:
    """What the update needs to know of a tuned layer."""

    target: Target
    noise: str  # layers with the same name have the same ξ
    size: float  # of its perturbation, over ε
    direct: float  # how much of that reaches the last block unchanged


def estimate(
    parts: list[Observation],
    direct: list[float],
    decrease: float,
    rate: float,
    config: ProbeConfig,
    device: torch.device,
) -> Estimates:
    """Give each estimate s a Polyak step: s · min(weight · decrease · coverage / curvature, rate · limit / length).

    `decrease` is the rate times the loss, and an estimate's coverage is its tokens' part of Σ‖δ‖².
    """
    gradients = solving.joined([part.gradients for part in parts], device)
    responses = solving.joined([part.responses for part in parts], device)
    starts = torch.tensor([0] + [len(part.gradients) for part in parts]).cumsum(0)
    owners = solving.joined([start + part.owners for start, part in zip(starts, parts, strict=False)], device)
    energy = sum(float(part.energy) for part in parts)
    slopes, copies = solving.own_slopes(gradients, responses, owners)
    limit = rate * config.step_limit(float(copies.sum() / copies.count_nonzero()))

    def scaled(step: Tensor, weight: float, tokens: Tensor, curvature: float, length: float) -> Tensor:
        coverage = float(tokens.square().sum()) / energy
        return step * min(weight * decrease * coverage / (curvature + solving.TINY), limit / (length + solving.TINY))

    means = slopes / copies.clamp(min=1)[:, None]
    length = float(means.norm()) / math.sqrt(int(copies.count_nonzero()))
    own = scaled(means, config.own_weight, gradients[copies > 0], float((slopes * means).sum()), length)

    pooled = solving.pooled_slopes(gradients, responses, config.largest_response)
    pooled, curvature, directions = solving.flattened(pooled, config.whitening)
    pooled = scaled(pooled, config.pooled_weight, gradients, curvature, float(pooled.norm()) / math.sqrt(len(pooled)))

    along, curvature, _ = solving.flattened(gradients, config.whitening)
    reach = sum(size**2 for size in direct)
    length = float(along.square().mean().sqrt()) * math.sqrt(reach / len(direct))
    return Estimates(own, pooled, scaled(along, config.direct_weight, gradients, curvature * reach, length), directions)


def layer_changes(
    layers: list[Layer],
    parts: list[Observation],
    found: Estimates,
    signs: Callable[[Target], Tensor],
    config: ProbeConfig,
) -> Iterator[tuple[Target, LowRank]]:
    """ΔW = −σ·gᵀV, where g = (own + pooled)·ξ + direct path · direct, and V comes from `solving.ridge`."""
    mixing, tokens = found.own + found.pooled, len(found.own)
    damping, noise, mixed = config.ridge_damping(tokens, found.directions), None, torch.empty(0)
    for index, layer in enumerate(layers):
        device = layer.target.device
        if noise != (noise := layer.noise):
            mixed = mixing.to(device) @ signs(layer.target)
        gradient = mixed.to(device) + layer.direct * found.direct.to(device) if layer.direct else mixed.to(device)
        if parts[0].inputs[index] is not None:  # otherwise it has the same inputs as the layer before
            solved = solving.ridge(
                _inputs(parts, index, device), tokens, damping, config.centring, config.longest_input
            )
        yield layer.target, LowRank(-layer.size * gradient.T, *solved)


def _inputs(parts: list[Observation], layer: int, device: torch.device) -> Tensor:
    """Every shard's learnt tokens, and then every shard's anchors."""
    halves = [torch.as_tensor(p.inputs[layer], device=device).tensor_split([len(p.gradients)]) for p in parts]
    return torch.cat([learnt for learnt, _ in halves] + [anchors for _, anchors in halves]).float()
