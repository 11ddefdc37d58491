"""Adam on whitened low-rank factors. A subclass says how the loss's gradient reaches each block."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss, Estimator, Loss, Settings, Step, Unsupported
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.factors.covariance import add_samples, whitener_of
from hf_quzo.estimators.factors.gradients import GradientCollector, Gradients
from hf_quzo.estimators.factors.passes import Disturbance, Trace, trace_loss, with_noise
from hf_quzo.estimators.factors.samples import InputSampler
from hf_quzo.estimators.factors.scale import limit_scale, start_scale
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.factors.tuned_layers import factor_targets, head_targets
from hf_quzo.estimators.factors.update import FactorUpdate
from hf_quzo.estimators.targets import Change, FactorTarget, Target
from hf_quzo.modeling.blocks import find_blocks, is_causal
from hf_quzo.modeling.structure import without_peft
from hf_quzo.quant.randomness import Stream

SMALLEST_RATE = 0.01
SAMPLED_INPUTS = 256  # tokens in each refresh of the whitening
FIRST_RIGHT_LENGTH = 0.5  # of a right factor's rows, on whitened inputs


class FactorEstimator(Estimator):
    """Each tuned layer computes W·x + left·right·x, and the factors are rounded into W towards the end of the run.

    Args:
        config: The settings. Unset, `ProbeConfig`'s preset for the kind of model.
    """

    learning_rate = 2.0
    state: FactorState
    state_class = FactorState
    gradients_class = Gradients

    def __init__(self, config: ProbeConfig | None = None) -> None:
        self._given = config

    def attach(self, model: nn.Module, settings: Settings) -> None:
        super().attach(model, settings)
        self.state = self.state_class()
        self.frozen_blocks = self.lowest_block
        self._checked_inputs = 0

    def find_targets(self, model: nn.Module) -> list[Target]:
        blocks = find_blocks(model)
        if blocks is None:
            raise Unsupported("the model is not a transformers model with one stack of blocks")
        self.blocks = blocks
        self.config = self._given or self.usual_config(is_causal(blocks, without_peft(model).config))
        self._heads = head_targets(model)
        return factor_targets(model, blocks, self.settings, self.config) + self._heads

    def usual_config(self, is_causal: bool) -> ProbeConfig:
        return ProbeConfig.preset("text" if is_causal else "encoder")

    @property
    def layers(self) -> list[FactorTarget]:
        """The targets in the blocks. A layer leaves them once it has been rounded in."""
        return [target for target in self.targets if isinstance(target, FactorTarget)]

    @property
    def lowest_block(self) -> int:
        tuned = {target.module for target in self.layers}
        holding = (index for index, block in enumerate(self.blocks) if not tuned.isdisjoint(block.modules()))
        return next(holding, len(self.blocks) - 1)

    def check_learning_rate(self, learning_rate: float) -> None:
        if 0 < learning_rate < SMALLEST_RATE:
            raise QuZOError(
                f"learning_rate={learning_rate:g} would learn nothing: the {self.name} estimator's rate is near 1, and "
                "is not on Adam's scale. Leave learning_rate unset."
            )

    def check(self, loss: Loss, step: Step) -> bool:
        """Takes the first measurements, until they hold enough inputs for the whitening to start from."""
        if isinstance(loss, BatchLoss):
            loss = replace(loss, parts=loss.parts[:1])  # which holds enough tokens
        found = self.measure(loss, replace(step, num_shards=1))
        if not found.inputs or not all(gradient.isfinite().all() for gradient in found.right.values()):
            return False
        self.observe([found])
        self._checked_inputs += max(map(len, found.inputs.values()))
        return self._checked_inputs >= SAMPLED_INPUTS // 2

    def conclude(self) -> bool:
        return self._checked_inputs > 0

    def adopt(self, state: dict[str, Any]) -> None:
        self.state = self.state_class(**state)
        self._set_subspaces()
        self._set_rounding_inputs()

    def measure(self, loss: Loss, step: Step) -> Gradients:
        batch = loss if isinstance(loss, BatchLoss) else BatchLoss(loss)
        is_due = self.state.steps & (self.state.steps - 1) == 0  # at steps 0, 1, 2, 4, 8 and so on
        tokens = math.ceil(SAMPLED_INPUTS / step.num_shards) if is_due else 0
        sampler = InputSampler(tokens, step.stream("inputs", step.shard))
        found = self.gradients_class(torch.zeros(()), batch.rows, input_weight=batch.input_weight / step.num_shards)
        disturb = partial(with_noise, batch.noise, step.stream("noise", step.shard))
        for part in batch.parts or [loss]:
            self._measure_part(part, GradientCollector(found, sampler), disturb, step)
        found.terms = batch.terms or found.terms
        found.inputs = sampler.samples()
        found.input_names = sampler.input_names
        found.output_sizes = sampler.output_sizes
        return found

    def _measure_part(self, loss: Loss, collector: GradientCollector, disturb: Disturbance, step: Step) -> None:
        def sampled_loss() -> Tensor:
            with collector.sampler.watching([*self.layers, *self._heads]):
                return loss()

        with collector.watching(self._heads):
            trace = trace_loss(sampled_loss, self.blocks, self.lowest_block, disturb)
        loss_tokens = int(trace.at_output.any(2).sum())
        found = collector.found
        found.loss = found.loss + trace.loss
        found.terms += loss_tokens
        if trace.loss.isfinite() and loss_tokens:
            with torch.enable_grad(), collector.watching(self.layers):
                self.propagate(trace, found, step)

    @abstractmethod
    def propagate(self, trace: Trace, found: Any, step: Step) -> None:
        """Run the tuned blocks again, and hand each a gradient. What reaches their layers is added to `found`."""

    def observe(self, measurements: list[Any]) -> None:
        """Update what is known of the model, apart from the gradient."""
        add_samples(self.state, measurements, self.config.components)

    def _set_subspaces(self) -> None:
        """A right factor starts as random directions of the whitened inputs."""
        for target in self.layers:
            if whiten := whitener_of(self.state, target, self.config.damping):
                shape = target.factors()[1].shape
                signs = Stream(self.settings.seed, "factor", target.name, device=target.device).signs(shape)
                target.set_subspace(whiten(signs * (FIRST_RIGHT_LENGTH / math.sqrt(shape[1]))))

    def _set_rounding_inputs(self) -> None:
        for target in self.layers:
            target.rounding_inputs = self.state.input_components.get(self.state.input_names.get(target.name, ""))

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, Change]]:
        if not any(found.right for found in measurements):
            return
        self.observe(measurements)
        if any(found.inputs for found in measurements):
            self._set_rounding_inputs()
        if not self.state.steps:
            start_scale(self.state, self.layers, measurements)
        limit_scale(self.state, measurements, self.settings.train_rows)
        yield from FactorUpdate(self.state, self.config, measurements, learning_rate).changes(self.layers, self._heads)
