"""Three estimates of the gradient at the layers' outputs, from unbiased and noisy to exact and partial."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.estimators.base import Measurement
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.regimes import Regime

POOLED_SHARE, DIRECT_SHARE = 0.3, 0.2


@dataclass
class Estimates:
    """Each is already scaled to the step that it should make."""

    mixing: Tensor  # (tokens, copies): how much of each copy's ξ a token takes
    along_stream: Tensor  # (tokens, features): a token's step along the residual stream, for a direct path of 1
    directions: float  # the effective rank of the tokens' gradients


def joined(parts: list[Measurement], name: str, device: torch.device) -> Tensor:
    pieces = [part[name].to(device) for part in parts]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def estimate(
    parts: list[Measurement], direct: list[float], fall: float, rate: float, regime: Regime, device: torch.device
) -> Estimates:
    """Each estimate gets a Polyak step, aimed at its share of the `fall` in loss, and no longer than the regime allows.

    `direct` says for each layer how much of its perturbation reaches the last block unchanged.
    """
    gradients, responses = joined(parts, "gradients", device), joined(parts, "responses", device)
    energy = sum(float(part["energy"]) for part in parts)
    own, copies = solving.own_slopes(gradients, responses, _owners(parts).to(device))
    limit = rate * regime.step_limit(float(copies.sum() / copies.count_nonzero()))

    def scaled(slopes: Tensor, share: float, tokens: Tensor, curvature: float, length: float) -> Tensor:
        covered = float(tokens.square().sum()) / energy  # how much of the loss these tokens stand for
        return slopes * min(share * fall * covered / (curvature + solving.TINY), limit / (length + solving.TINY))

    means = own / copies.clamp(min=1)[:, None]
    length = float(means.norm()) / math.sqrt(int(copies.count_nonzero()))
    mixing = scaled(means, regime.own_share, gradients[copies > 0], float((own * means).sum()), length)

    pooled, curvature, directions = solving.flattened(solving.pooled_slopes(gradients, responses))
    mixing += scaled(pooled, POOLED_SHARE, gradients, curvature, float(pooled.norm()) / math.sqrt(len(pooled)))

    along, curvature, _ = solving.flattened(gradients)
    reach = sum(size**2 for size in direct)
    length = float(along.square().mean().sqrt()) * math.sqrt(reach / len(direct))
    return Estimates(mixing, scaled(along, DIRECT_SHARE, gradients, curvature * reach, length), directions)


def _owners(parts: list[Measurement]) -> Tensor:
    """For each copied token, its row among the gradients."""
    owners, start = [], 0
    for part in parts:
        owners.append(start + torch.arange(len(part["responses"])) % len(part["gradients"]))
        start += len(part["gradients"])
    return torch.cat(owners)
