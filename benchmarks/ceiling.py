"""`probe`'s update with the exact gradient at the scored tokens: what a perfect estimate would reach. It backprops."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators import Loss, Probe, Step
from hf_quzo.estimators.probe.passes import locate_scored
from hf_quzo.estimators.probe.solving import taught
from hf_quzo.estimators.probe.token_choice import make_plan
from hf_quzo.estimators.probe.update import Estimates, Layer, layer_changes, query_changes, steadied
from hf_quzo.estimators.targets import LowRank, Target
from hf_quzo.modeling.packing import packing_of


class Ceiling(Probe):
    """For one shard a step. Its step has the remembered estimate's rule."""

    copies = 1  # type: ignore[assignment]

    def measure(self, loss: Loss, step: Step) -> Any:
        learnt = make_plan(locate_scored(self.blocks, loss), step, self.copies, self.config).learnt
        outputs, places = list[Tensor](), list[Tensor]()

        def keep(block: nn.Module, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            outputs.append(output.requires_grad_())
            places.append(learnt if (packing := packing_of(block)) is None else packing.place.flatten()[learnt])

        with contextlib.ExitStack() as stack, torch.enable_grad():
            for target in (*self.layers, *self.query_layers):
                block = next(block for block in self.blocks if target.module in block.modules())
                stack.enter_context(target.module.register_forward_hook(partial(keep, block)))
            gradients = torch.autograd.grad(loss(), outputs)
        self._exact = [gradient.flatten(0, 1)[at].float() for gradient, at in zip(gradients, places, strict=True)]
        seen: Any = super().measure(loss, step)
        for sample, exact in zip(seen.queries, self._exact[len(self.layers) :], strict=True):
            sample.gradients = exact
        return seen

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, LowRank]]:
        (seen,) = measurements
        config = steadied([seen], float(seen.loss), self.config)
        tokens = taught(seen.gradients)
        gram, unit = seen.gradients[tokens] @ seen.gradients[tokens].T, torch.eye(len(tokens), device=tokens.device)
        top = float(torch.linalg.eigvalsh(gram)[-1])
        whitening = torch.linalg.inv(unit + config.whitening * gram / top)
        layers = [Layer(t, t.name, size, 0.0) for t, size in zip(self.layers, seen.sizes.tolist(), strict=True)]
        exact = {layer.target: layer.size * found[tokens] for layer, found in zip(layers, self._exact, strict=False)}
        gradients = torch.stack(list(exact.values()))
        steps, spread = whitening @ gradients, float((whitening * gram).sum()) * (1 + config.whitening) / top
        wanted = config.remembered_weight * math.sqrt(spread) * seen.loss / (steps * gradients).sum()
        scale = learning_rate * min(wanted, config.longest_step / steps.square().mean().sqrt())
        found = Estimates(tokens, scale * whitening, 0 * unit, unit, {}, float(gram.trace()) / top, unit.new_ones(1))
        yield from layer_changes(layers, [seen], found, exact.__getitem__, config)
        decrease = learning_rate * float(seen.loss)
        yield from query_changes(self.query_layers, [seen], found, decrease, learning_rate, config)
