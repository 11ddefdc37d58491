"""From observations to changes of weights: estimate the gradient at each layer's output, and solve for ΔW."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.measure import Observation
from hf_quzo.estimators.targets import LowRank, Target


@dataclass
class Layer:
    """What the update needs to know of a tuned layer."""

    target: Target
    noise: str  # layers with the same name have the same ξ
    size: float  # of its perturbation, over ε
    path: float  # the part of its output that reaches the last block unchanged
    jacobian: Tensor | None = None  # K, for the rest, if the layer writes to the residual stream
    is_last: bool = False  # whether it writes after all other layers, so that δ is its gradient


@dataclass
class Estimates:
    """The three estimates at the taught tokens, each already scaled to the step that it should make."""

    tokens: Tensor  # those tokens, among the learnt ones of all shards
    own: Tensor  # (tokens, copies): how much of each copy's ξ a token takes
    pooled: Tensor  # the same, in the layers that have no K
    direct: Tensor  # (tokens, features): a token's step along the residual stream, for a path of 1
    remembered: dict[str, Tensor]  # that step times Kᵀ, by the name of the noise
    directions: float  # the effective rank of the tokens' gradients
    kept: Tensor  # (tokens, 1): the share of its remembered step that a token takes below the last layer
    coverage: float = 1.0  # the tokens' part of Σ‖δ‖²


def steadied(parts: list[Observation], loss: float, config: ProbeConfig) -> ProbeConfig:
    """More damping where the tokens have little in common: what they share is learnt, and none of them by heart."""
    if not config.noisy_loss:
        return config
    device = parts[0].gradients.device
    gradients = solving.joined([part.gradients for part in parts], device)
    tokens = solving.taught(gradients)
    last = [next(x for x in reversed(part.inputs) if x is not None) for part in parts]
    inputs = solving.joined(last, device)[_rows(parts, tokens.cpu(), config.anchors)].float()
    damping = config.ridge_damping(len(tokens), 1.0)
    directions, inputs = solving.ridge(inputs, len(tokens), damping, config.centring, config.longest_input)
    noise = loss * (1 - solving.agreement(gradients[tokens], directions @ inputs[: len(tokens)].T))
    return replace(config, extra_damping=config.extra_damping * (1 + (noise / config.noisy_loss) ** 2))


def estimate(
    parts: list[Observation], layers: list[Layer], decrease: float, rate: float, config: ProbeConfig
) -> Estimates:
    """Give each estimate s a Polyak step: s · min(weight · decrease · coverage / curvature, rate · limit / length).

    `decrease` is the rate times the loss, and an estimate's coverage is its tokens' part of Σ‖δ‖². A step along
    one direction overshoots soonest, so the remembered estimate's weight goes with the square root of their number.
    """
    device = layers[-1].target.device
    gradients = solving.joined([part.gradients for part in parts], device)
    responses = solving.joined([part.responses for part in parts], device)
    starts = torch.tensor([0] + [len(part.gradients) for part in parts]).cumsum(0)
    owners = solving.joined([start + part.owners for start, part in zip(starts, parts, strict=False)], device)
    energy = sum(float(part.energy) for part in parts)
    tokens = solving.taught(gradients)
    slopes, copies = solving.own_slopes(gradients, responses, owners)
    own_limit = config.step_limit(float(copies.sum() / copies.count_nonzero()))
    gradients, slopes, copies = gradients[tokens], slopes[tokens], copies[tokens]

    def coverage(covered: Tensor) -> float:
        return min(1.0, float(covered.square().sum()) / energy)

    def factor(
        weight: float, covered: Tensor, curvature: float, length: float, limit: float = config.longest_step
    ) -> float:
        wanted = weight * decrease * coverage(covered) / (abs(curvature) + solving.TINY)
        return min(wanted, rate * limit / (length + solving.TINY))

    own = slopes / copies.clamp(min=1)[:, None]
    length = float(own.norm()) / math.sqrt(max(1, int(copies.count_nonzero())))
    own *= factor(config.own_weight, gradients[copies > 0], float((slopes * own).sum()), length, own_limit)

    pooled = torch.zeros_like(own)
    if any(layer.jacobian is None for layer in layers):
        pooled = solving.pooled_slopes(gradients, responses, config.largest_response)
        pooled, curvature, _ = solving.flattened(pooled, config.whitening)
        pooled *= factor(config.pooled_weight, gradients, curvature, float(pooled.norm()) / math.sqrt(len(pooled)))

    along, strongest, directions = solving.flattened(gradients, config.whitening)
    spread = float((along * gradients).sum()) / (strongest + solving.TINY)
    both = torch.stack([along, gradients])
    jacobians = {layer.noise: layer.jacobian for layer in layers if layer.jacobian is not None}
    through = {name: both @ jacobian.T for name, jacobian in jacobians.items()}
    curvature = square = 0.0
    for layer in (layer for layer in layers if layer.noise in through):
        step, gradient = through[layer.noise].add(both, alpha=layer.path).mul_(layer.size).flatten(1)
        curvature, square = curvature + float(step @ gradient), square + float(step @ step) / len(step)
    scale = factor(config.remembered_weight * math.sqrt(spread), gradients, curvature, math.sqrt(square / len(layers)))
    remembered = {name: scale * part[0] for name, part in through.items()}
    kept = config.kept_share(solving.joined([part.passed for part in parts], device)[tokens, None])
    return Estimates(tokens, own, pooled, scale * along, remembered, directions, kept, coverage(gradients))


def layer_changes(
    layers: list[Layer],
    parts: list[Observation],
    found: Estimates,
    signs: Callable[[Target], Tensor],
    config: ProbeConfig,
) -> Iterator[tuple[Target, LowRank]]:
    """ΔW = −σ·gᵀV, where V comes from `solving.ridge`.

    g = own·ξ + σ·direct·(path + Kᵀ) in a layer that writes to the residual stream, and (own + pooled)·ξ in any other.
    The second term shrinks where the last block resists it, and the last layer makes up for part of that. Pushing on
    would only make the block resist more, until the step goes uphill.
    """
    tokens, rows = len(found.tokens), _rows(parts, found.tokens.cpu(), config.anchors)
    damping = config.ridge_damping(tokens, found.directions)
    noise, mixed = None, torch.empty(0)
    for index, layer in enumerate(layers):
        device, writes = layer.target.device, layer.noise in found.remembered
        if noise != (noise := layer.noise):
            mixed = (found.own if writes else found.own + found.pooled).to(device) @ signs(layer.target)
        gradient = mixed.to(device)
        if writes:
            if layer.is_last and layer.path and config.resisted_below:
                steady = found.direct * layer.path * (1 + config.handed_up * (len(layers) - 1) * (1 - found.kept))
            else:
                steady = found.remembered[layer.noise].add(found.direct, alpha=layer.path) * found.kept
            gradient = gradient.add(steady.to(device), alpha=layer.size)
        if parts[0].inputs[index] is not None:  # otherwise it has the same inputs as the layer before
            inputs = solving.joined([torch.as_tensor(part.inputs[index]) for part in parts], device)[rows].float()
            solved = solving.ridge(inputs, tokens, damping, config.centring, config.longest_input)
        yield layer.target, LowRank(-layer.size * gradient.T, *solved)


def query_changes(
    targets: list[Target], parts: list[Observation], found: Estimates, decrease: float, rate: float, config: ProbeConfig
) -> Iterator[tuple[Target, LowRank]]:
    """ΔW = −σ²·gᵀV, with one Polyak step for all the layers that make queries."""
    tokens, rows = len(found.tokens), _rows(parts, found.tokens.cpu(), config.anchors)
    damping = config.ridge_damping(tokens, found.directions)
    samples = list(zip(*(part.queries for part in parts), strict=True))
    sizes = [fmean(sample.size for sample in own) for own in samples]
    gradients = [
        size * solving.joined([sample.gradients for sample in own], target.device)[found.tokens.to(target.device)]
        for target, own, size in zip(targets, samples, sizes, strict=True)
    ]
    if not (curvature := sum(float(gradient.float().square().sum()) for gradient in gradients)) > 0:
        return
    length = math.sqrt(curvature / sum(gradient.numel() for gradient in gradients))
    scale = min(config.query_weight * decrease * found.coverage / curvature, rate * config.longest_step / length)
    for target, own, size, gradient in zip(targets, samples, sizes, gradients, strict=True):
        inputs = solving.joined([sample.inputs for sample in own], target.device)[rows].float()
        solved = solving.ridge(inputs, tokens, damping, config.centring, config.longest_input)
        yield target, LowRank(-scale * size * gradient.float().T, *solved)


def _rows(parts: list[Observation], taught: Tensor, most_easy: int) -> Tensor:
    """Among all shards' inputs: the taught tokens, and then those to preserve, which are the others and anchors."""
    sampled = (torch.arange(len(torch.as_tensor(part.inputs[0]))) < len(part.gradients) for part in parts)
    is_learnt = torch.cat(list(sampled))
    learnt, anchors = is_learnt.nonzero()[:, 0], (~is_learnt).nonzero()[:, 0]
    easy = learnt[~torch.isin(learnt, learnt[taught])]
    return torch.cat([learnt[taught], easy[:: math.ceil((len(easy) + 1) / (most_easy + 1))], anchors])
