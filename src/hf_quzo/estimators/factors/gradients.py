"""From the gradient at a layer's output to those of its factors."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Measured
from hf_quzo.estimators.factors.samples import InputSampler
from hf_quzo.estimators.targets import FactorTarget, Target


@dataclass
class Gradients(Measured):
    """What one shard shows, by the names of the targets. Inputs and outputs are sampled only now and then."""

    rows: int = 0  # of the training data
    terms: int = 0  # of the loss
    left: dict[str, Tensor] = field(default_factory=dict)
    right: dict[str, Tensor] = field(default_factory=dict)  # a task head's parameters count as right factors
    inputs: dict[str, Tensor] = field(default_factory=dict)
    input_weight: float = 1.0  # of that sample, among those of all shards
    input_names: dict[str, str] = field(default_factory=dict)  # the first target that reads the same input
    output_sizes: dict[str, Tensor] = field(default_factory=dict)  # the RMS of a typical token's output


class GradientCollector:
    """Adds to `found` whatever gradient reaches a target's layer. A `sampler` is shown the inputs that it reaches."""

    def __init__(self, found: Gradients, sampler: InputSampler) -> None:
        self.found = found
        self.sampler = sampler

    @contextlib.contextmanager
    def watching(self, targets: Iterable[Target]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for target in targets:
                stack.enter_context(target.module.register_forward_hook(partial(self._watch, target)))
            yield

    def _watch(self, target: Target, _layer: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        if not output.requires_grad:  # a sum and not a leaf, since the model may go on to edit it in place
            output = output + output.new_zeros((), requires_grad=True)
        output.register_hook(partial(self._add_gradients, target, arguments[0].detach().flatten(0, -2)))
        return output

    def _add_gradients(self, target: Target, x: Tensor, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2).float()
        lengths = gradient.norm(dim=1)
        reached = lengths != 0
        if not reached.any():
            return
        if not reached.all():
            x = x[reached]
            gradient = gradient[reached]
        x = x.float()
        self.sampler.add_reached(target, x, lengths[reached])
        if isinstance(target, FactorTarget):
            left, right = target.factors()
            _add(self.found.left, target.name, gradient.T @ (x @ right.T))
            _add(self.found.right, target.name, (gradient @ left).T @ x)
        elif len(target.shape) == 2:
            _add(self.found.right, target.name, gradient.T @ x)
        else:
            _add(self.found.right, target.name, gradient.sum(0))


def _add(totals: dict[str, Tensor], name: str, value: Tensor) -> None:
    totals[name] = value.add_(totals[name]) if name in totals else value


def total_gradient(shards: list[dict[str, Tensor]], target: Target) -> Tensor | None:
    """The sum over the shards that reached the target, if any did."""
    parts = [shard[target.name].to(target.device) for shard in shards if target.name in shard]
    return sum(parts[1:], parts[0]) if parts else None
