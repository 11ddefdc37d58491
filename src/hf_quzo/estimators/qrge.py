"""Estimators that perturb the weights: the paper's Q-RGE2, and its baselines Q-RGE1 and MeZO."""

import logging
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Estimator, Loss, Measured, Settings, Step, register
from hf_quzo.estimators.directions import low_bit_normal
from hf_quzo.estimators.targets import Dense, Target
from hf_quzo.quant.randomness import Stream

logger = logging.getLogger(__name__)

RELATIVE_PERTURBATION = 0.01  # of the RMS of the weights
DEFAULT_BITS = 4
PAPERS_RATE = 1e-6
MEMORY = 0.9
FLAT_STEPS_BEFORE_WARNING = 10


@dataclass
class Slopes(Measured):
    slopes: Tensor  # μ along each direction


class DirectionEstimator(Estimator):
    """μ = [L(w + ε·u₁) − L(w − ε·u₁)] / 2ε for each of n directions, then w ← w − η·Σ μ·u₂ / n.

    Subclasses say how u₁ and u₂ are drawn.

    Args:
        normalized: Divide μ by its running RMS, which makes η the size of a step. If not, η is the paper's.

    Example:
        ```python
        class Signs(DirectionEstimator):
            def direction(self, stream, shape, for_update):
                return Dense(stream.signs(shape))
        ```
    """

    normalized = True

    def __init__(self, normalized: bool = True) -> None:
        self.normalized = normalized
        if not normalized:
            self.learning_rate = PAPERS_RATE

    def attach(self, model: nn.Module, settings: Settings) -> None:
        super().attach(model, settings)
        self.epsilon = settings.perturbation_scale or RELATIVE_PERTURBATION * self.weight_size
        self.queries = settings.num_perturbations or 1

    @abstractmethod
    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        """u₂ if `for_update`, else u₁. Both are replayed from the same `stream`."""

    def check_learning_rate(self, learning_rate: float) -> None:
        if self.normalized and 0 < learning_rate < self.learning_rate / 10:
            advice = "%s will learn very little at learning_rate=%g. Leave it unset to get %g."
            logger.warning(advice, self.name, learning_rate, self.learning_rate)

    def measure(self, loss: Loss, step: Step) -> Slopes:
        losses = []
        for query in range(self.queries):
            for size in (self.epsilon, -self.epsilon):
                with torch.no_grad(), self.perturbed(partial(self._scaled, step, query, False, size)):
                    losses.append(loss().float())
        plus, minus = torch.stack(losses).view(-1, 2).T
        return Slopes((plus + minus).mean() / 2, (plus - minus) / (2 * self.epsilon))

    def updates(self, measurements: list[Slopes], step: Step, learning_rate: float) -> Iterator[tuple[Target, Dense]]:
        slopes = torch.stack([measurement["slopes"].cpu().double() for measurement in measurements]).sum(0)
        if size := self._running_rms(float(slopes.square().mean())):
            for target in self.targets:
                gradient = self.gradient(target, slopes.tolist(), step)
                yield target, Dense(gradient.values, -learning_rate / (size if self.normalized else 1) * gradient.scale)

    def gradient(self, target: Target, slopes: list[float], step: Step) -> Dense:
        """The estimate Σ μ·u₂ / n."""
        terms = (self._scaled(step, query, True, slope / len(slopes), target) for query, slope in enumerate(slopes))
        if len(slopes) == 1:
            return next(terms)
        total = torch.zeros(target.shape, device=target.device)
        for term in terms:
            total.add_(term.values, alpha=term.scale)
        return Dense(total)

    def _scaled(self, step: Step, query: int, for_update: bool, size: float, target: Target) -> Dense:
        direction = self.direction(step.stream(query, target.name, device=target.device), target.shape, for_update)
        return Dense(direction.values, size * direction.scale)

    def _running_rms(self, square: float) -> float:
        """0 for a flat loss. One steep slope cannot make a step more than twice the usual."""
        state = self.state
        state["flat_steps"] = 0 if square else state.get("flat_steps", 0) + 1
        if state["flat_steps"] == FLAT_STEPS_BEFORE_WARNING:
            logger.warning(
                "Perturbations have not changed the loss for %d steps, so nothing is being learnt. Raise "
                "perturbation_scale from %g, or use a larger batch or a smoother loss.",
                *(FLAT_STEPS_BEFORE_WARNING, self.epsilon),
            )
        if not square:
            return 0.0
        state["mean_square"] = MEMORY * state.get("mean_square", square) + (1 - MEMORY) * square
        return max(state["mean_square"], square / 4) ** 0.5


class QRGE2(DirectionEstimator):
    """u₁ and u₂ are independent low-bit roundings of one Gaussian, so E[u₁·u₂ᵀ] = I and the estimate is unbiased.

    The name "qrge2" stands for `QuickQRGE2`, which builds on this.

    Example:
        ```python
        QuZOConfig("out", estimator=QRGE2(normalized=False), pending_rank=0, learning_rate=1e-6, max_steps=6000)
        ```
    """

    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        return low_bit_normal(stream, shape, self.settings.perturbation_bits or DEFAULT_BITS, int(for_update))


@register
class QRGE1(DirectionEstimator):
    """One rounding serves as both, which stretches the estimate by the rounding's variance.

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

    Example:
        ```python
        QuZOConfig("out", estimator="mezo", max_steps=2000)
        ```
    """

    def direction(self, stream: Stream, shape: tuple[int, ...], for_update: bool) -> Dense:
        return Dense(stream.normal(shape))
