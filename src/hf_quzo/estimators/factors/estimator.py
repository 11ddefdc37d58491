"""Adam on whitened low-rank factors. A subclass says how the loss's gradient reaches each block."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss, Estimator, Loss, Settings, Step, Unsupported
from hf_quzo.estimators.factors.adam import adam_direction
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.factors.gradients import GradientCollector, Gradients
from hf_quzo.estimators.factors.passes import Trace, trace_loss
from hf_quzo.estimators.factors.tuned_layers import factor_targets, head_targets
from hf_quzo.estimators.factors.whitening import OUTLIERS, Whitener, principal_components
from hf_quzo.estimators.targets import Change, Dense, FactorSteps, FactorTarget, Target
from hf_quzo.modeling.blocks import find_blocks, is_causal
from hf_quzo.modeling.structure import without_peft
from hf_quzo.quant.randomness import Stream

SMALLEST_RATE = 0.01
SAMPLED_INPUTS = 256  # tokens in each refresh of the whitening
# A gradient from fewer loss tokens than this is noisier, so the scale starts lower in proportion, down to a floor.
MANY_TOKENS = 256
FEW_TOKENS_SCALE = 0.25
EARLY_RIGHT_STEP = 24  # over the step's number squared, so that a right factor soon turns to where the gradient is
RESCALING_RATE = 0.3  # the part of a Newton step that is taken, at a learning rate of 1
LARGEST_RESCALING = 0.4
SMALLEST_SCALE = 0.05  # so that noisy slopes cannot bring a run to a halt
REFERENCE_RANK = 8  # at which the left factor's step is `left_step`
FIRST_RIGHT_LENGTH = 0.5  # of a right factor's rows, on whitened inputs
HIDDEN_HEAD_STEP = 0.1  # of a task head's inner layers, beside its last


@dataclass
class FactorState:
    """Dicts go by the names of the targets, and those about inputs by the first target that reads them."""

    steps: int = 0
    scale: float = 1.0  # of the left factors, and of their steps. See `_rescale`.
    largest_loss: float = 0.0
    left_moments: dict[str, Tensor] = field(default_factory=dict)
    right_moments: dict[str, Tensor] = field(default_factory=dict)
    output_sizes: dict[str, float] = field(default_factory=dict)
    input_names: dict[str, str] = field(default_factory=dict)
    input_components: dict[str, Tensor] = field(default_factory=dict)
    input_traces: dict[str, float] = field(default_factory=dict)
    input_weights: dict[str, float] = field(default_factory=dict)  # of the samples that have gone into those two


class FactorEstimator(Estimator):
    """Each tuned layer computes W·x + left·right·x, and the factors are rounded into W towards the end of the run.

    With P the layer's `Whitener`, σ the RMS of its outputs, n its inputs and η the learning rate:

        left ← left − η · left_step · σ · Adam(∇left)          right ← right − η · right_step / √n · Adam(∇right·P)·P

    Args:
        config: The settings. Unset, `ProbeConfig`'s preset for the kind of model.
    """

    learning_rate = 2.0
    state: FactorState
    state_class = FactorState
    gradients_class = Gradients
    keeps_block_inputs = False

    def __init__(self, config: ProbeConfig | None = None) -> None:
        self._given = config

    def attach(self, model: nn.Module, settings: Settings) -> None:
        super().attach(model, settings)
        self.state = self.state_class()

    def find_targets(self, model: nn.Module) -> list[Target]:
        blocks = find_blocks(model)
        if blocks is None:
            raise Unsupported("the model is not a transformers model with one stack of blocks")
        self.blocks = blocks
        preset = "text" if is_causal(blocks, without_peft(model).config) else "encoder"
        self.config = self._given or ProbeConfig.preset(preset)
        self._heads = head_targets(model)
        return factor_targets(model, blocks, self.settings, self.config) + self._heads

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
        """Takes a first measurement, from which the whitening starts."""
        found = self.measure(loss, replace(step, num_shards=1))
        if not found.inputs or not all(gradient.isfinite().all() for gradient in found.right.values()):
            return False
        self.observe([found])
        return True

    def adopt(self, state: dict[str, Any]) -> None:
        self.state = self.state_class(**state)
        self._set_subspaces()

    def measure(self, loss: Loss, step: Step) -> Gradients:
        is_due = self.state.steps & (self.state.steps - 1) == 0  # at steps 0, 1, 2, 4, 8 and so on
        tokens = math.ceil(SAMPLED_INPUTS / step.num_shards) if is_due else 0
        weight = loss.input_weight if isinstance(loss, BatchLoss) else 1.0
        found = self.gradients_class(torch.zeros(()), input_weight=weight / step.num_shards)
        collector = GradientCollector(found, tokens, step.stream("inputs", step.shard))
        with collector.watching(self._heads):
            trace = trace_loss(loss, self.blocks, self.lowest_block, self.keeps_block_inputs)
        found.loss = trace.loss
        found.loss_tokens = int(trace.at_output.any(2).sum())
        if trace.loss.isfinite() and found.loss_tokens:
            with torch.enable_grad(), collector.watching(self.layers):
                self.propagate(trace, found, step)
        return found

    @abstractmethod
    def propagate(self, trace: Trace, found: Any, step: Step) -> None:
        """Run the tuned blocks again, and hand each a gradient. What reaches their layers is added to `found`."""

    def observe(self, measurements: list[Any]) -> None:
        """Update what is known of the model, apart from the gradient."""
        state = self.state
        names = dict.fromkeys(name for found in measurements for name in found.inputs)
        for name in names:
            self._add_inputs(name, [found for found in measurements if name in found.inputs])
        for found in measurements:  # the first stands, so that a step keeps its size as the outputs change
            sizes = {name: float(size) for name, size in found.output_sizes.items() if size > 0}
            state.output_sizes = sizes | state.output_sizes
            state.input_names = found.input_names | state.input_names

    def _add_inputs(self, name: str, shards: list[Gradients]) -> None:
        """The covariance is a weighted mean over all samples so far."""
        state = self.state
        earlier = state.input_weights.get(name, 0.0)
        total = earlier + sum(found.input_weight for found in shards)
        device = shards[0].inputs[name].device
        parts = [found.inputs[name].to(device).float() * math.sqrt(found.input_weight / total) for found in shards]
        rows = torch.cat(parts)
        trace = sum(float(part[OUTLIERS:].square().sum()) for part in parts)
        state.input_traces[name] = state.input_traces.get(name, 0.0) * earlier / total + trace
        if earlier:
            rows = torch.cat([rows, state.input_components[name].to(rows) * math.sqrt(earlier / total)])
        state.input_components[name] = principal_components(rows, self.config.components).bfloat16()
        state.input_weights[name] = total

    def _whitener(self, target: Target) -> Whitener | None:
        """None for a layer that no gradient has reached yet."""
        name = self.state.input_names.get(target.name, "")
        if name not in self.state.input_traces:
            return None
        components = self.state.input_components[name].to(target.device, torch.float32)
        return Whitener(components, self.state.input_traces[name], self.config.damping)

    def _set_subspaces(self) -> None:
        """A right factor starts as random directions of the whitened inputs."""
        for target in self.layers:
            if whiten := self._whitener(target):
                shape = target.factors()[1].shape
                signs = Stream(self.settings.seed, "factor", target.name, device=target.device).signs(shape)
                components = self.state.input_components[self.state.input_names[target.name]]
                target.set_subspace(whiten(signs * (FIRST_RIGHT_LENGTH / math.sqrt(shape[1]))), components)

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, Change]]:
        if not any(found.right for found in measurements):
            return
        self.observe(measurements)
        self.state.steps += 1
        if self.state.steps == 1:
            loss_tokens = sum(found.loss_tokens for found in measurements)
            self.state.scale = min(1.0, max(FEW_TOKENS_SCALE, loss_tokens / MANY_TOKENS))
        rescaling = self._rescale(measurements, learning_rate)
        right_rate = learning_rate * (1 + EARLY_RIGHT_STEP / self.state.steps**2)
        for target in self.targets:
            whiten = self._whitener(target)
            right = _total([found.right for found in measurements], target)
            if whiten is None or right is None:
                continue
            if isinstance(target, FactorTarget):
                left = _total([found.left for found in measurements], target)
                left_step = self._left_step(target, left, learning_rate * self.state.scale)
                left_step += (rescaling - 1) * target.factors()[0]
                yield target, FactorSteps(left_step, self._right_step(target, right, whiten, right_rate))
            else:
                yield target, self._head_step(target, right, whiten, learning_rate)
        if any(found.inputs for found in measurements):
            self._set_subspaces()  # for the rounding, which wants the latest components

    def _rescale(self, measurements: list[Gradients], rate: float) -> float:
        """What to multiply all that has been learnt by, and all later steps: less than 1 where the run has overshot.

        No one rate suits every task. But a fresh batch shows the loss's slope along the whole change so far, and the
        largest loss stands in for half of the curvature there. So this is a damped Newton step on one number.
        """
        state = self.state
        state.largest_loss = max(state.largest_loss, abs(sum(float(found.loss) for found in measurements)))
        slope = 0.0
        for target in self.layers:
            if (gradient := _total([found.left for found in measurements], target)) is not None:
                slope += float((gradient * target.factors()[0]).sum())
        newton = slope / (2 * state.largest_loss) if state.largest_loss else 0.0
        change = RESCALING_RATE * rate * max(-LARGEST_RESCALING, min(newton, LARGEST_RESCALING))
        scale = min(1.0, max(SMALLEST_SCALE, state.scale * math.exp(-change)))
        rescaling = scale / state.scale
        state.scale = scale
        return rescaling

    def _left_step(self, target: Target, gradient: Any, rate: float) -> Tensor:
        direction = adam_direction(gradient, self.state.left_moments, target.name, self.state.steps)
        size = self.config.left_step * self.state.output_sizes.get(target.name, 0.0)
        return direction * (-rate * size * math.sqrt(REFERENCE_RANK / gradient.shape[1]))

    def _right_step(self, target: Target, gradient: Tensor, whiten: Whitener, rate: float) -> Tensor:
        direction = adam_direction(whiten(gradient), self.state.right_moments, target.name, self.state.steps)
        return whiten(direction) * (-rate * self.config.right_step / math.sqrt(gradient.shape[1]))

    def _head_step(self, target: Target, gradient: Tensor, whiten: Whitener, rate: float) -> Dense:
        """A weight moves as a right factor does, and a bias as one of its columns."""
        if target.module is not self._heads[-1].module:
            rate *= HIDDEN_HEAD_STEP
        if gradient.ndim == 2:
            change = self._right_step(target, gradient, whiten, rate)
        else:
            direction = adam_direction(gradient, self.state.right_moments, target.name, self.state.steps)
            change = direction * (-rate * self.config.right_step / math.sqrt(whiten.width))
        return Dense(change)


def _total(shards: list[dict[str, Tensor]], target: Target) -> Tensor | None:
    parts = [shard[target.name].to(target.device) for shard in shards if target.name in shard]
    return sum(parts[1:], parts[0]) if parts else None
