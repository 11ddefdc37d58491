"""Q-RGE2 with more slopes from a pair of passes: one direction for each row, and a control variate."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import ESTIMATORS, BatchLoss, Loss, Measured, Step, Unsupported
from hf_quzo.estimators.qrge.activation_stats import output_as_leaf
from hf_quzo.estimators.qrge.subspace import SubspaceQRGE2, SubspaceState
from hf_quzo.estimators.targets import Dense, Target
from hf_quzo.modeling.rows import up_to_last

RANK = 32
# Lengths relative to a token's residual stream, at the default perturbation_scale and learning_rate of 1%.
PERTURBATION_LENGTH = 0.04
STEP_LENGTH = 0.07
MAX_GAIN = 12.0  # see `_boosts`
CONTROL_DECAY = 0.97  # see `_control_weights`
CONTROL_DAMPING = 0.2

# From a target's index, its inputs and the rows of those that are not padding, to (tokens, output directions).
OutputChange = Callable[[int, Tensor, Tensor | None], Tensor]


@dataclass
class PerRowState(SubspaceState):
    outputs: Tensor = field(default_factory=lambda: torch.zeros(0, 0))  # (output directions, width)
    stream_norm: float = 0.0  # the typical length of a scored token's residual stream
    moments: Tensor | None = None  # the decayed sum of `RowSlopes.moments`


@dataclass
class RowSlopes(Measured):
    gradients: list[Tensor]  # of each target: (output directions, whitened input directions)
    moments: Tensor  # the sums of products, over rows, of each target's predicted slope and the measured one


class PerRowQRGE2(SubspaceQRGE2):
    """In `SubspaceQRGE2`'s layers, each row has a direction of its own, which adds u₁ to the output at each token:

        μ = [L(+ε·u₁) − L(−ε·u₁)] / 2ε          gradient = Σ over tokens of [δ + (μ − Σ δ·u₁)·u₂]·xᵀ

    δ, the head's own gradient, is a control variate: it lowers the noise, and leaves the mean as it is. Each row's loss
    must be known.

    Example:
        ```python
        QuZOConfig("out", estimator="qrge2_per_row", max_steps=500)
        ```
    """

    name = "qrge2_per_row"
    rule_state: PerRowState
    state_class = PerRowState
    default_rank = RANK
    by_row = True

    def conclude(self) -> bool:
        if not self.stats.by_row:
            raise Unsupported("the loss is not a language model's, known row by row")
        super().conclude()
        self.rule_state.outputs = self.stats.output_directions()
        self.rule_state.stream_norm = self.stats.stream_norm()
        return True

    def _target_unit(self) -> float:
        """A step is already sized by the residual stream."""
        return 1.0

    def measure(self, loss: Loss, step: Step) -> RowSlopes:  # type: ignore[override]
        if not isinstance(loss, BatchLoss) or loss.by_row is None or loss.scored is None:
            raise QuZOError(
                "This qrge2 run began on a loss that is known row by row, and this one is not. Keep to one kind of "
                "loss, or set estimator='qrge2_subspace'."
            )
        by_row = partial(self._block_cache().run, loss.by_row)
        pairs = [self._measure_pair(by_row, loss.scored.cpu(), step, query) for query in range(self.queries)]
        by_target = zip(*(pair.gradients for pair in pairs), strict=True)
        return RowSlopes(
            loss=torch.stack([pair.loss for pair in pairs]).mean(),
            gradients=[torch.stack(parts).mean(0) for parts in by_target],
            moments=torch.stack([pair.moments for pair in pairs]).sum(0),
        )

    def _measure_pair(self, by_row: Loss, scored: Tensor, step: Step, query: int) -> RowSlopes:
        """Two passes, along and against one direction for each row."""
        layers = len(self.targets)
        tokens = scored.numel()
        outputs = len(self.rule_state.outputs)
        shape = (layers, tokens, outputs)
        u1 = self.direction(step.stream(query, step.shard), shape, False).rows()
        u2 = self.direction(step.stream(query, step.shard), shape, True).rows()
        epsilon = self._length(PERTURBATION_LENGTH, self.epsilon) / math.sqrt(layers * outputs)
        boosts = _boosts(scored)
        # The first pass fills these in, and the second uses the same gains.
        inputs = [torch.zeros(tokens, target.shape[1]) for target in self.targets]
        gains = torch.ones(layers, tokens, 1)

        def along(index: int, x: Tensor, rows: Tensor | None) -> Tensor:
            target = self.targets[index]
            not_padding = slice(None) if rows is None else rows.cpu()
            directions = self.rule_state.inputs[target.name]["directions"].to(x.device)
            coordinates = (x.float() @ directions.T).cpu()
            inputs[index][not_padding] = coordinates[not_padding] * self._whitening(target)
            gains[index] = (boosts * inputs[index].norm(dim=1, keepdim=True)).clamp(1, MAX_GAIN)
            return epsilon * gains[index] * u1[index]

        def against(index: int, _x: Tensor, _rows: Tensor | None) -> Tensor:
            return -epsilon * gains[index] * u1[index]

        plus, delta_plus = self._perturbed_pass(by_row, along, tokens)
        minus, delta_minus = self._perturbed_pass(by_row, against, tokens)
        slopes = (plus - minus) / (2 * epsilon)
        delta = (delta_plus + delta_minus) / 2  # either alone holds the loss's curvature, which the slope does not

        weights = self._control_weights()
        predicted = (gains * u1 * delta).view(layers, len(slopes), -1).sum(2)  # (layers, rows)
        residuals = (slopes - weights @ predicted).repeat_interleave(tokens // len(slopes))
        at_outputs = weights[:, None, None] * delta + residuals[:, None] * u2 / gains
        return RowSlopes(
            loss=(plus + minus).sum() / 2,
            gradients=[at_output.T @ x for at_output, x in zip(at_outputs, inputs, strict=True)],
            moments=predicted @ torch.cat([predicted, slopes[None]]).T,
        )

    def _perturbed_pass(self, by_row: Loss, change: OutputChange, tokens: int) -> tuple[Tensor, Tensor]:
        """Each row's loss, and δ as (tokens, output directions)."""
        outputs = self.rule_state.outputs.cpu()
        with self._outputs_changed(change), output_as_leaf(self._blocks[-1]) as leaves:
            losses = by_row()
            total = losses.sum()
        losses = losses.detach().float().cpu()
        if not total.requires_grad:  # a batch without labels
            return losses, torch.zeros(tokens, len(outputs))
        delta = torch.autograd.grad(total, leaves)[0].flatten(0, 1).float().cpu()
        return losses, delta @ outputs.T

    @contextlib.contextmanager
    def _outputs_changed(self, change: OutputChange) -> Iterator[None]:
        def product(index: int, layer: Any, x: Tensor, rows: Tensor | None) -> Tensor:
            y = layer.product(x, rows)
            return y.addmm_(change(index, x, rows).to(y), self.rule_state.outputs.to(y))

        with contextlib.ExitStack() as stack:
            for index, target in enumerate(self.targets):
                layer: Any = target.module
                stack.enter_context(layer.overridden(partial(product, index, layer)))
            yield

    def _control_weights(self) -> Tensor:
        """How much of δ reaches each target, by least squares on earlier steps. It is independent of this one's u."""
        moments = self._past_moments()
        if not moments.any():
            return torch.zeros(len(moments))
        gram = moments[:, :-1].double()
        products = moments[:, -1].double()
        # Few slopes cannot tell the targets apart, so each weight is drawn towards one that suits them all.
        common = products.sum() / gram.sum().clamp(min=1e-300)
        ridge = CONTROL_DAMPING * gram.diagonal().mean()
        return torch.linalg.solve(gram + ridge * torch.eye(len(gram)), products + ridge * common).float()

    def _past_moments(self) -> Tensor:
        """Of the targets that are left, which are the topmost."""
        count = len(self.targets)
        if self.rule_state.moments is None:
            return torch.zeros(count, count + 1)
        return self.rule_state.moments[-count:, -count - 1 :].cpu()

    def _whitening(self, target: Target) -> Tensor:
        """Gives each input direction the same weight, and a scored token's inputs a length of about 1."""
        spreads = self.rule_state.inputs[target.name]["spreads"].cpu()
        return 1 / (spreads * math.sqrt(len(spreads)))

    def _length(self, usual: float, size: float) -> float:
        """A length in the residual stream, for a `size` that is given for a weight, as it is to `QRGE2`."""
        return usual * size / (0.01 * self.weight_size) * self.rule_state.stream_norm

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, Dense]]:
        moments = sum(measurement.moments for measurement in measurements)
        self.rule_state.moments = CONTROL_DECAY * self._past_moments() + moments
        by_target = zip(*(measurement.gradients for measurement in measurements), strict=True)
        gradients = [torch.stack(parts).sum(0) for parts in by_target]
        norm = self._running_rms(sum(float(gradient.square().sum()) for gradient in gradients))
        if not norm:
            return
        scale = -self._length(STEP_LENGTH, learning_rate) / norm
        for target, gradient in zip(self.targets, gradients, strict=True):
            change = self.rule_state.outputs.cpu().T @ (gradient * self._whitening(target))
            yield target, Dense(change.to(target.device), scale)


def _boosts(scored: Tensor) -> Tensor:
    """For each token, the gain of its u₁ over the length of its inputs. Its u₂ is divided by the same gain.

    A token that is not scored has a small gradient, so it can be perturbed more and then adds less noise to the step:
    with these gains, all of a row's add at most what its scored tokens do.
    """
    scored_count = scored.sum(1, keepdim=True).clamp(min=1)
    unscored_count = (up_to_last(scored).sum(1, keepdim=True) - scored_count).clamp(min=1)
    boosts = (unscored_count / scored_count).sqrt()
    return boosts.where(~scored, 0).view(-1, 1)


ESTIMATORS[PerRowQRGE2.name] = PerRowQRGE2
