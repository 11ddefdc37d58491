"""Learns from the tokens that are too many to copy, along the residual stream of the top blocks.

There the direct path is most of the gradient, and it is exact. The noise that is left comes from the sample of tokens.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Measurement
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.estimates import joined
from hf_quzo.estimators.probe.observation import Observation
from hf_quzo.estimators.probe.plan import Plan
from hf_quzo.estimators.targets import LowRank, Target

DEPTH = 1 / 6  # the share of the blocks, from the top
TOKENS_A_SOLVE = 256
FLATTENING = 30.0
DAMPING, CENTRING = 10.0, 0.7
LONGEST_STEP = 0.05  # relative to the last block's output, for a learning rate of 1


def top_paths(blocks: nn.ModuleList, layers: list[Target], direct: dict[str, float]) -> dict[int, float]:
    """By their index, the layers of the top blocks that have a `direct` path, and its strength."""
    top = set(blocks[int(len(blocks) * (1 - DEPTH)) :].modules())
    return {index: direct[t.name] for index, t in enumerate(layers) if t.module in top and direct.get(t.name)}


def measured(seen: Observation, plan: Plan) -> Measurement:
    """What `skim` needs of one share."""
    if not plan.skimming:
        return {}
    return {
        "skimmed gradients": seen.gradient[plan.skimmed.to(seen.gradient.device)].float(),
        "output size": seen.output_size,
        **{f"skimmed inputs {index}": inputs for index, inputs in seen.skimmed_inputs.items()},
    }


@dataclass
class Skim:
    parts: list[Measurement]
    steps: list[Tensor]  # for each group of tokens, the change of the last block's output that it asks for

    def added_to(self, change: LowRank, layer: int, share: float) -> LowRank:
        """`share` turns a change of the last block's output into this layer's part in it."""
        inputs = joined(self.parts, f"skimmed inputs {layer}", change.right.device).tensor_split(len(self.steps))
        rights = [solving.ridge(group.float(), len(group), DAMPING, CENTRING)[0] for group in inputs]
        lefts = [share * step.T.to(change.left.device) for step in self.steps]
        return LowRank(torch.cat([change.left, *lefts], 1), torch.cat([change.right, *rights]), change.inputs)


def skim(parts: list[Measurement], fall: float, rate: float, device: torch.device) -> Skim | None:
    """A Polyak step, as for the other estimates, lengthened by what the damping will take off. None without tokens."""
    skimming = [part for part in parts if "skimmed gradients" in part]
    if not skimming:
        return None
    gradients = joined(skimming, "skimmed gradients", device)
    groups = gradients.tensor_split(math.ceil(len(gradients) / TOKENS_A_SOLVE))
    along = torch.cat([solving.flattened(group, FLATTENING)[0] for group in groups])
    covered = float(gradients.square().sum()) / sum(float(part["energy"]) for part in parts)
    polyak = DAMPING * fall * covered / (float((along * gradients).sum()) + solving.TINY)
    limit = rate * LONGEST_STEP * float(skimming[0]["output size"]) * math.sqrt(len(along))
    size = min(polyak, limit / (float(along.norm()) + solving.TINY))
    return Skim(skimming, list(along.mul_(-size).tensor_split(len(groups))))
