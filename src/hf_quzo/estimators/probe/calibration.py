"""The first pass of a run, in which each copy is perturbed at one layer. It shows how much each layer matters."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.measure import Observation
from hf_quzo.estimators.probe.solving import TINY


def one_layer_each(signs: list[Tensor], epsilon: float, index: int, sources: slice) -> Tensor:
    """A `Noise` in which the copy with a layer's index gets that layer's signs, and no other."""
    own = signs[index][sources]
    values = torch.zeros(len(own), len(signs), own.shape[1], device=own.device)
    values[:, index] = own * epsilon
    return values


def calibrated(
    seen: Observation, signs: dict[str, Tensor], writers: Container[str], config: ProbeConfig
) -> dict[str, Any]:
    """gain = median sensitivity / the layer's, or one sensitive layer would drown all the others.

    A writer's direct path is the mean of response·ξ / σ: how much of its output arrives unchanged.
    """
    responses, direct = seen.responses.cpu(), dict[str, float]()
    sensitivity = responses.square().sum(2).mean(0).sqrt() + TINY
    gains = (sensitivity.median() / sensitivity).clamp(max=config.largest_gain)
    for index, (name, own) in enumerate(signs.items()):
        if name in writers and (size := float(seen.sizes[index])):
            path = float((responses[:, index] * own.cpu()).mean()) / size
            direct[name] = path if path > config.weakest_direct_path else 0.0
    return {"gains": dict(zip(signs, gains.tolist(), strict=True)), "direct": direct}
