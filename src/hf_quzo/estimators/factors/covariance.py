"""A running sketch of each tuned layer's inputs, and the size of its outputs."""

import math

import torch

from hf_quzo.estimators.factors.gradients import Gradients
from hf_quzo.estimators.factors.samples import OUTLIERS
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.factors.whitening import Whitener, principal_components
from hf_quzo.estimators.targets import Target


def add_samples(state: FactorState, measurements: list[Gradients], components: int) -> None:
    state.step_weight = max(state.step_weight, sum(found.input_weight for found in measurements))
    for name in dict.fromkeys(name for found in measurements for name in found.inputs):
        _add_inputs(state, name, [found for found in measurements if name in found.inputs], components)
    for found in measurements:  # the first stands, so that a step keeps its size as the outputs change
        sizes = {name: float(size) for name, size in found.output_sizes.items() if size > 0}
        state.output_sizes = sizes | state.output_sizes
        state.input_names = found.input_names | state.input_names


def _add_inputs(state: FactorState, name: str, shards: list[Gradients], components: int) -> None:
    """The covariance is a weighted mean over all samples so far."""
    earlier = state.input_weights.get(name, 0.0)
    total = earlier + sum(found.input_weight for found in shards)
    device = shards[0].inputs[name].device
    parts = [found.inputs[name].to(device).float() * math.sqrt(found.input_weight / total) for found in shards]
    trace = sum(float(part[OUTLIERS:].square().sum()) for part in parts)
    state.input_traces[name] = state.input_traces.get(name, 0.0) * earlier / total + trace
    if earlier:
        parts.insert(0, state.input_components[name].to(parts[0]) * math.sqrt(earlier / total))
    state.input_components[name] = principal_components(torch.cat(parts), components).bfloat16()
    state.input_weights[name] = total


def whitener_of(state: FactorState, target: Target, damping: float) -> Whitener | None:
    """None for a layer that no gradient has reached yet."""
    name = state.input_names.get(target.name, "")
    if name not in state.input_traces:
        return None
    components = state.input_components[name].to(target.device, torch.float32)
    return Whitener(components, state.input_traces[name], damping / state.step_weight)
