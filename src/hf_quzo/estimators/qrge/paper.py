"""Estimators that perturb the weights: the paper's Q-RGE2, and its baselines Q-RGE1 and MeZO."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import ESTIMATORS, Estimator, Loss, Measured, Settings, Step, register
from hf_quzo.estimators.qrge.directions import low_bit_normal
from hf_quzo.estimators.qrge.residuals import ResidualTarget
from hf_quzo.estimators.targets import CodesTarget, Dense, Target
from hf_quzo.quant.randomness import Stream

logger = logging.getLogger(__name__)

RELATIVE_PERTURBATION = 0.01  # of the RMS of the weights
DEFAULT_BITS = 4
PAPERS_RATE = 1e-6
RMS_DECAY = 0.9
FLAT_STEPS_BEFORE_WARNING = 10


@dataclass
class Slopes(Measured):
    slopes: Tensor  # μ along each direction


@dataclass
class SlopeState:
    mean_square: float | None = None  # the running mean of μ², from the first slope on
    flat_steps: int = 0  # in a row, in which no perturbation changed the loss
    residuals: dict[str, Tensor] | None = None  # of each layer, where rounding errors are carried forward


class DirectionEstimator(Estimator):
    """μ = [L(w + ε·u₁) − L(w − ε·u₁)] / 2ε for each of n directions, then w ← w − η·Σ μ·u₂ / n.

    Subclasses say how u₁ and u₂ are drawn.

    Args:
        normalized: Divide μ by its running RMS, which makes η the size of a step. If not, η is the paper's.
        error_feedback: With `pending_rank=0` on a grid coarser than int8, carry each step's rounding error to the
            next, at a byte a weight. Unset, it follows `normalized`, so `normalized=False` is the paper's rule exactly.

    Attributes:
        rule_state: What the rule carries from step to step. `state` stays a dict, for a subclass's own use.

    Example:
        ```python
        class Signs(DirectionEstimator):
            def direction(self, stream, shape, for_update):
                return Dense(stream.signs(shape))
        ```
    """

    normalized = True
    error_feedback = True
    state_class: type[SlopeState] = SlopeState

    def __init__(self, normalized: bool = True, error_feedback: bool | None = None) -> None:
        self.normalized = normalized
        self.error_feedback = normalized if error_feedback is None else error_feedback
        if not normalized:
            self.learning_rate = PAPERS_RATE

    def attach(self, model: nn.Module, settings: Settings) -> None:
        super().attach(model, settings)
        self.epsilon = settings.perturbation_scale or RELATIVE_PERTURBATION * self.weight_size
        self.queries = settings.num_perturbations or 1
        self.rule_state = self.state_class()
        if self.error_feedback and any(map(_is_coarse, self.targets)):
            self.rule_state.residuals = {}
        self._round_as_the_state_says()

    def _round_as_the_state_says(self) -> None:
        """A resumed run goes on rounding as it began."""
        residuals = self.rule_state.residuals
        targets = []
        for target in self.targets:
            if _is_coarse(target):
                plain = CodesTarget(target.name, target.module)
                target = plain if residuals is None else ResidualTarget(plain, residuals)
            targets.append(target)
        self.targets = targets

    def state_dict(self) -> dict[str, Any]:
        known = {name: value for name, value in vars(self.rule_state).items() if value is not None}
        return super().state_dict() | known

    def adopt(self, state: dict[str, Any]) -> None:
        names = {field.name for field in fields(self.state_class)}
        self.rule_state = self.state_class(**{name: value for name, value in state.items() if name in names})
        self.state = {name: value for name, value in state.items() if name not in names}
        self._round_as_the_state_says()

    @abstractmethod
    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        """Draw one direction, with a mean square near 1.

        Args:
            stream: Its random numbers, which are the same for u₁ and for u₂.
            shape: Of the values to return.
            for_update: True for u₂, which is stepped along. False for u₁, which is measured along.
        """

    def check_learning_rate(self, learning_rate: float) -> None:
        if self.normalized and 0 < learning_rate < self.learning_rate / 10:
            advice = "%s will learn very little at learning_rate=%g. Leave it unset to get %g."
            logger.warning(advice, self.name, learning_rate, self.learning_rate)

    def measure(self, loss: Loss, step: Step) -> Slopes:
        plus = []
        minus = []
        for query in range(self.queries):
            plus.append(self._perturbed_loss(loss, step, query, self.epsilon))
            minus.append(self._perturbed_loss(loss, step, query, -self.epsilon))
        sums = torch.stack(plus) + torch.stack(minus)
        differences = torch.stack(plus) - torch.stack(minus)
        return Slopes(sums.mean() / 2, differences / (2 * self.epsilon))

    @torch.no_grad()
    def _perturbed_loss(self, loss: Loss, step: Step, query: int, size: float) -> Tensor:
        with self.perturbed(partial(self._scaled_direction, step=step, query=query, size=size, for_update=False)):
            return loss().float().reshape(())

    def updates(self, measurements: list[Slopes], step: Step, learning_rate: float) -> Iterator[tuple[Target, Dense]]:
        slopes = torch.stack([measurement["slopes"].cpu().double() for measurement in measurements]).sum(0)
        rms = self._running_rms(float(slopes.square().mean()))
        if not rms:
            return
        rate = learning_rate / rms if self.normalized else learning_rate
        for target in self.targets:
            gradient = self.gradient(target, slopes.tolist(), step)
            yield target, Dense(gradient.values, -rate * gradient.scale)

    def gradient(self, target: Target, slopes: list[float], step: Step) -> Dense:
        """The estimate Σ μ·u₂ / n.

        Args:
            target: Whose gradient it is.
            slopes: μ along each of the n directions.
            step: The one in which they were measured.
        """
        if len(slopes) == 1:  # which keeps the direction's few bits
            return self._scaled_direction(target, step, 0, slopes[0], for_update=True)
        total = torch.zeros(target.shape, device=target.device)
        for query, slope in enumerate(slopes):
            term = self._scaled_direction(target, step, query, slope / len(slopes), for_update=True)
            total.add_(term.values, alpha=term.scale)
        return Dense(total)

    def _scaled_direction(self, target: Target, step: Step, query: int, size: float, for_update: bool) -> Dense:
        stream = step.stream(query, target.name, device=target.device)
        direction = self.direction(stream, target.shape, for_update)
        return Dense(direction.values, size * direction.scale)

    def _running_rms(self, square: float) -> float:
        """0 for a flat loss. One steep slope cannot make a step more than twice the usual."""
        state = self.rule_state
        if not square:
            state.flat_steps += 1
            if state.flat_steps == FLAT_STEPS_BEFORE_WARNING:
                logger.warning(
                    "Perturbations have not changed the loss for %d steps, so nothing is being learnt. Raise "
                    "perturbation_scale from %g, or use a larger batch or a smoother loss.",
                    FLAT_STEPS_BEFORE_WARNING,
                    self.epsilon,
                )
            return 0.0
        state.flat_steps = 0
        previous = square if state.mean_square is None else state.mean_square
        state.mean_square = RMS_DECAY * previous + (1 - RMS_DECAY) * square
        return max(state.mean_square, square / 4) ** 0.5


def _is_coarse(target: Target) -> TypeGuard[CodesTarget]:
    return isinstance(target, CodesTarget) and target.module.grid.coarse


class QRGE2(DirectionEstimator):
    """u₁ and u₂ are independent low-bit roundings of one Gaussian, so E[u₁·u₂ᵀ] = I and the estimate is unbiased.

    This is the paper's rule, `estimator="qrge2_paper"`. The name "qrge2" stands for `QuickQRGE2`, which chooses.

    Args:
        normalized: Divide μ by its running RMS, which makes η the size of a step. If not, η is the paper's.
        error_feedback: With `pending_rank=0` on a grid coarser than int8, carry each step's rounding error to the
            next, at a byte a weight. Unset, it follows `normalized`, so `normalized=False` is the paper's rule exactly.

    Example:
        ```python
        QuZOConfig("out", estimator=QRGE2(normalized=False), pending_rank=0, learning_rate=1e-6, max_steps=6000)
        ```
    """

    @property
    def algorithm(self) -> str:
        return "qrge2_paper" if self.name == "qrge2" else self.name

    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        return low_bit_normal(stream, shape, self.settings.perturbation_bits or DEFAULT_BITS, int(for_update))


class _QRGE2ByName(QRGE2):
    """A run resumes only under the name in its checkpoints, which for a `QRGE2` object is "qrge2"."""

    name = "qrge2_paper"


ESTIMATORS[_QRGE2ByName.name] = _QRGE2ByName


@register
class QRGE1(DirectionEstimator):
    """One rounding serves as both, which stretches the estimate by the rounding's variance.

    Args:
        normalized: As in `QRGE2`.
        error_feedback: Likewise.

    Example:
        ```python
        QuZOConfig("out", estimator="qrge1", max_steps=2000)
        ```
    """

    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        return low_bit_normal(stream, shape, self.settings.perturbation_bits or DEFAULT_BITS, 0)


@register
class MeZO(DirectionEstimator):
    """The Gaussian itself, in float.

    Args:
        normalized: As in `QRGE2`.
        error_feedback: Likewise.

    Example:
        ```python
        QuZOConfig("out", estimator="mezo", max_steps=2000)
        ```
    """

    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        return Dense(stream.normal(shape))
