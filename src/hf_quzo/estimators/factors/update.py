"""From gradients to steps: Adam on the factors, with whitened inputs.

With P a layer's `Whitener`, σ the RMS of its outputs, n its inputs, s the learnt scale and η the learning rate:

    left ← left − η · s · left_step · σ · Adam(∇left)          right ← right − η · right_step / √n · Adam(∇right·P)·P
"""

import math
from collections.abc import Iterator

from torch import Tensor, nn

from hf_quzo.estimators.factors.adam import adam_direction
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.factors.covariance import whitener_of
from hf_quzo.estimators.factors.gradients import Gradients, total_gradient
from hf_quzo.estimators.factors.scale import update_scale
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.factors.whitening import Whitener
from hf_quzo.estimators.targets import Change, Dense, FactorSteps, FactorTarget, Target

EARLY_RIGHT_STEP = 16  # over the step's number squared, so that a right factor soon turns to where the gradient is
REFERENCE_RANK = 8  # at which the left factor's step is `left_step`
HIDDEN_HEAD_STEP = 0.1  # of a task head's inner layers, beside its last


class FactorUpdate:
    """One step's changes, from the gradients of all its shards. It advances `state`."""

    def __init__(self, state: FactorState, config: ProbeConfig, measurements: list[Gradients], rate: float) -> None:
        self.state = state
        self.config = config
        self.measurements = measurements
        self.rate = rate * state.pace

    def changes(self, layers: list[FactorTarget], heads: list[Target]) -> Iterator[tuple[Target, Change]]:
        self.state.steps += 1
        rescaling = update_scale(self.state, layers, self.measurements, self.rate)
        # Beside anchors the data's own strong directions are hardly whitened, so long steps along them would overshoot.
        right_rate = self.rate * (1 + EARLY_RIGHT_STEP / (self.state.step_weight * self.state.steps**2))
        for target in (*layers, *heads):
            whiten = whitener_of(self.state, target, self.config.damping)
            right = total_gradient([found.right for found in self.measurements], target)
            if whiten is None or right is None:
                continue
            if isinstance(target, FactorTarget):
                left_step = self._left_step(target) + (rescaling - 1) * target.factors()[0]
                yield target, FactorSteps(left_step, self._right_step(target, right, whiten, right_rate))
            else:
                yield target, self._head_step(target, right, whiten, heads[-1].module)

    def _left_step(self, target: Target) -> Tensor:
        gradient = total_gradient([found.left for found in self.measurements], target)
        assert gradient is not None
        direction = adam_direction(gradient, self.state.left_moments, target.name, self.state.steps)
        size = self.config.left_step * self.state.output_sizes.get(target.name, 0.0)
        return direction * (-self.rate * self.state.scale * size * math.sqrt(REFERENCE_RANK / gradient.shape[1]))

    def _right_step(self, target: Target, gradient: Tensor, whiten: Whitener, rate: float) -> Tensor:
        direction = adam_direction(whiten(gradient), self.state.right_moments, target.name, self.state.steps)
        return whiten(direction) * (-rate * self.config.right_step / math.sqrt(whiten.width))

    def _head_step(self, target: Target, gradient: Tensor, whiten: Whitener, last_layer: nn.Module) -> Dense:
        """A weight moves as a right factor does, and a bias as one of its columns."""
        rate = self.rate if target.module is last_layer else self.rate * HIDDEN_HEAD_STEP
        if gradient.ndim == 2:
            return Dense(self._right_step(target, gradient, whiten, rate))
        direction = adam_direction(gradient, self.state.right_moments, target.name, self.state.steps)
        return Dense(direction, -rate * self.config.right_step / math.sqrt(whiten.width))
