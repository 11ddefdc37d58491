"""`Probe`: a second forward pass, in which each sublayer is handed the gradient through measured Jacobians."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Step, Unsupported, register
from hf_quzo.estimators.factors.estimator import FactorEstimator
from hf_quzo.estimators.factors.gradients import Gradients
from hf_quzo.estimators.factors.passes import BlockCall, Trace
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.probe import jacobians
from hf_quzo.estimators.probe.copies import Copies
from hf_quzo.estimators.probe.sublayers import run_sublayers
from hf_quzo.estimators.targets import Target
from hf_quzo.modeling.blocks import mixing_layers, residual_writers
from hf_quzo.modeling.structure import without_peft
from hf_quzo.quant.linear import quantized_layers

STEPS_BETWEEN_COPIES = 4  # once the Jacobians are known
# By which an unperturbed copy may miss its original: in float32, and where activations are rounded.
FLOAT_MISMATCH = 0.02
ROUNDED_MISMATCH = 0.15


@dataclass
class ProbeState(FactorState):
    jacobians: dict[int, Tensor] = field(default_factory=dict)  # K = J − I, by the first block of each run
    copies_seen: int = 0


@dataclass
class ProbedGradients(Gradients):
    responses: dict[int, jacobians.Responses] = field(default_factory=dict)  # by the first block of each run


@register
class Probe(FactorEstimator):
    """Forward-only: the gradient travels from block to block by mean Jacobians, which perturbed copies of tokens show.

    Exact derivatives run through the head and the last MLP, and inside one sublayer at a time.

    Args:
        config: The settings. Unset, `ProbeConfig`'s preset for the kind of model.

    Example:
        >>> estimator = Probe(ProbeConfig(copies=16))  # for QuZOConfig(estimator=estimator)
    """

    state: ProbeState
    state_class = ProbeState
    gradients_class = ProbedGradients

    def find_targets(self, model: nn.Module) -> list[Target]:
        self.targets = super().find_targets(model)
        config = without_peft(model).config
        self._width = config.get_text_config().hidden_size
        writers = residual_writers(self.blocks, self._width, config.is_encoder_decoder)
        self._writers = writers - {getattr(writer, "base_layer", None) for writer in writers}  # an adapter's is inside
        self._mixing = {layer for block in self.blocks for layer in mixing_layers(block)}
        last = len(self.blocks) - 1  # whose MLP is differentiated, and whose attention counts as the identity
        self._runs = jacobians.block_runs(self.lowest_block, last, self._width, self.config.jacobian_bytes)
        return self.targets

    def propagate(self, trace: Trace, found: ProbedGradients, step: Step) -> None:
        reached = trace.at_output.any(2) | trace.below_last_mlp.any(2)  # they differ where rows share their start
        tokens = reached.flatten().nonzero()[:, 0].cpu()
        lowest = len(self.blocks) - len(trace.calls)
        signals = self._signals(trace, tokens, lowest)
        del trace.at_output, trace.below_last_mlp
        sampled = None if found.responses else self._sample(tokens, step)  # one part of a batch is enough
        dtype = trace.inputs[0].dtype
        copies = None
        for index, call in enumerate(trace.calls, lowest):
            hidden = trace.inputs.pop(0).to(dtype)
            run = next((run for run in self._runs if index in run), None)
            if sampled is not None and run is not None and index == run.start:
                copies = self._copies(hidden, sampled, step, index)
            by_layer = self._by_layer(call, signals.pop(index), signals[index + 1])
            run_batch = partial(run_sublayers, call, by_layer, tokens)
            output = run_batch(hidden) if copies is None else copies.follow(call, run_batch, hidden)
            if copies is not None and run is not None and index == run[-1]:
                self._check_copies(copies, output)
                found.responses[run.start] = jacobians.responses_of(copies.signs, copies.responses())
                copies = None

    def _signals(self, trace: Trace, tokens: Tensor, lowest: int) -> dict[int, Tensor]:
        """What stands for the gradient at each block's input, and one past the last at its output. At loss tokens."""
        end = len(self.blocks)
        rows = tokens.to(trace.at_output.device)
        signals = {end: trace.at_output.flatten(0, 1)[rows], end - 1: trace.below_last_mlp.flatten(0, 1)[rows]}
        for run in reversed(self._runs):
            if run.stop > lowest:
                carried = jacobians.carried_down(signals[run.stop], self.state.jacobians.get(run.start), len(run))
                signals.update(zip(run, carried, strict=True))
        return signals

    def _by_layer(self, call: BlockCall, at_input: Tensor, at_output: Tensor) -> dict[nn.Module, Tensor]:
        """What attention writes goes on through the block's MLP, much as the block's input does."""
        writers = [layer for layer in call.block.modules() if layer in self._writers]
        return {layer: at_input if layer in self._mixing else at_output for layer in writers}

    def _sample(self, tokens: Tensor, step: Step) -> Tensor | None:
        """The loss tokens to copy. None in a step that needs no copies."""
        is_known = self.state.copies_seen >= jacobians.KNOWN_AFTER * self._width
        if is_known and self.state.steps % STEPS_BETWEEN_COPIES:
            return None
        count = math.ceil(self.config.sampled_tokens / step.num_shards)
        shuffled = tokens[step.stream("sampled tokens", step.shard).permutation(len(tokens))]
        return shuffled[torch.arange(count) % len(tokens)]

    def _copies(self, hidden: Tensor, tokens: Tensor, step: Step, block: int) -> Copies:
        count = self.settings.num_perturbations or self.config.copies
        epsilon = self.settings.perturbation_scale or self.config.epsilon
        return Copies(hidden, tokens, count, epsilon, step.stream("signs", step.shard, block, self.state.copies_seen))

    def _check_copies(self, copies: Copies, hidden: Tensor) -> None:
        """On the first batch, while `auto` can still fall back on another estimator."""
        if self.state.copies_seen:
            return
        is_rounded = any(layer.rounds_activations for layer in quantized_layers(self.blocks).values())
        is_precise = hidden.dtype.itemsize >= 4 and not is_rounded
        mismatch = copies.mismatch(hidden)
        if mismatch > (FLOAT_MISMATCH if is_precise else ROUNDED_MISMATCH):
            raise Unsupported(f"an unperturbed probe misses its token's output by {mismatch:.1%}")

    def observe(self, measurements: list[Any]) -> None:
        super().observe(measurements)
        state = self.state
        for found in measurements:
            for start, responses in found.responses.items():
                if start not in state.jacobians:
                    state.jacobians[start] = torch.zeros(self._width, self._width)
                state.jacobians[start] = state.jacobians[start].to(self.targets[-1].device)
                jacobians.fit(state.jacobians[start], responses, state.copies_seen)
            state.copies_seen += max((len(responses.signs) for responses in found.responses.values()), default=0)
