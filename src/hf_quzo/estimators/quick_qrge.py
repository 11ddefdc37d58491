"""What `estimator="qrge2"` is: Q-RGE2 with fewer unknowns, more slopes from a pair of passes, and shorter passes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import selection
from hf_quzo.estimators.base import DENSE_RANK, ESTIMATORS, BatchLoss, Loss, Measured, Step
from hf_quzo.estimators.lower_pass import LowerPass, can_share
from hf_quzo.estimators.qrge import QRGE2
from hf_quzo.estimators.subspace import aim_at_strong_inputs
from hf_quzo.estimators.survey import TOKENS, Survey, output_as_leaf
from hf_quzo.estimators.targets import Dense, FloatTarget, PendingTarget, Target
from hf_quzo.modeling.blocks import find_blocks, residual_writers
from hf_quzo.modeling.rows import up_to_last
from hf_quzo.modeling.structure import has_adapter, without_peft

DEPTH = 0.4  # the upper share of the blocks that is tuned
RANK = 32
# Lengths relative to a token's residual stream, at the default perturbation_scale and learning_rate of 1%.
PERTURBATION, STEP = 0.04, 0.07
LARGEST_GAIN = 12.0  # see `_boosts`
GUESS_MEMORY, GUESS_DAMPING = 0.97, 0.2  # see `_guess_weights`


@dataclass
class RowSlopes(Measured):
    gradients: list[Tensor]  # of each target: (output directions, whitened input directions)
    moments: Tensor  # the sums of products, over rows, of each target's guessed slope and the measured one


class QuickQRGE2(QRGE2):
    """Q-RGE2 on low-rank factors of the layers that write to the residual stream in the upper blocks.

    Where each row's loss is known, each row has a direction of its own, which adds u₁ to the output at each token:

        μ = [L(+ε·u₁) − L(−ε·u₁)] / 2ε          gradient = Σ over tokens of [δ + (μ − Σ δ·u₁)·u₂]·xᵀ

    δ, the head's own gradient, is a control variate: it lowers the noise, and leaves the mean as it is. Other losses
    get one direction for the batch. With `pending_rank=0`, `target_modules` or an adapter this is `QRGE2` itself.

    Example:
        ```python
        QuZOConfig("out", estimator="qrge2", max_steps=500)
        ```
    """

    _survey: Survey | None
    _shares: bool | None  # whether the lower blocks can run once for all passes

    def __init__(self) -> None:
        super().__init__(normalized=True)

    @property
    def name(self) -> str:
        return "qrge2"

    def find_targets(self, model: nn.Module) -> list[Target]:
        """`QRGE2`'s, until the first batches have been seen."""
        self._plain, self._survey, self._shares = super().find_targets(model), None, None
        self._floats: list[Target] = [target for target in self._plain if isinstance(target, FloatTarget)]
        self._blocks, settings = list(find_blocks(model) or ()), self.settings
        if self._blocks and not has_adapter(model) and settings.pending_rank != 0 and settings.target_modules is None:
            upper, config = self._blocks[int(len(self._blocks) * (1 - DEPTH)) :], without_peft(model).config
            writers = residual_writers(
                nn.ModuleList(upper), config.get_text_config().hidden_size, config.is_encoder_decoder
            )
            layers = {name: layer for name, layer in selection.chosen_layers(model, None).items() if layer in writers}
            self._survey = Survey(upper, layers, by_row=not self._floats) if layers else None
        return self._plain

    def check(self, loss: Loss, step: Step) -> bool:
        if self._survey is None:
            return super().check(loss, step)
        self._survey.take(loss, step.stream("survey"))
        if self._shares is None and self._survey.tokens:
            self._shares = can_share(self._blocks[: -len(self._survey.upper)], loss)
        return self._survey.tokens >= TOKENS and self.conclude()

    def conclude(self) -> bool:
        if (survey := self._survey) is None or not survey.tokens:
            return False
        rank = self.settings.pending_rank or (RANK if survey.by_row else DENSE_RANK)
        inputs = {name: found for name in survey.layers if (found := survey.strong_inputs(name, rank))}
        self.state |= {"inputs": inputs, "shares_lower_pass": self._shares}
        if survey.by_row:
            self.state |= {"outputs": survey.strong_outputs(), "stream_norm": survey.stream_norm()}
        return True

    def adopt(self, state: dict[str, Any]) -> None:
        """A state without "inputs" is `QRGE2`'s, and its run goes on as it began."""
        self.state, self._survey = state, None
        if "inputs" in state:
            self.targets = [*(self._aimed(name, found) for name, found in state["inputs"].items()), *self._floats]
        else:
            self.targets = self._plain
            aim_at_strong_inputs(self._model, [target for target in self._plain if isinstance(target, PendingTarget)])

    def _aimed(self, name: str, inputs: dict[str, Tensor]) -> Target:
        layer: Any = self._model.get_submodule(name)
        target = PendingTarget(name, layer, len(inputs["directions"]), self.settings.seed)
        directions = inputs["directions"].to(target.device).contiguous()
        target.set_subspace(directions, torch.cat([directions, inputs["strongest"].to(directions)]))
        if "outputs" not in self.state:  # so that fewer layers move the model as far as all of them did
            target.unit = math.sqrt((len(self._plain) - len(self._floats)) / len(self.state["inputs"]))
        return target

    def measure(self, loss: Loss, step: Step) -> Any:
        lower = LowerPass(self._frozen_blocks() if self.state.get("shares_lower_pass") else [])
        if "outputs" not in self.state:
            return super().measure(partial(lower.run, loss), step)
        if not isinstance(loss, BatchLoss) or loss.by_row is None or loss.scored is None:
            raise QuZOError(
                "This qrge2 run began on a loss that is known row by row, and this one is not. Keep to one kind of "
                "loss, or set pending_rank=0."
            )
        by_row = partial(lower.run, loss.by_row)
        pairs = [self._measure_pair(by_row, loss.scored, step, query) for query in range(self.queries)]
        gradients = [torch.stack(parts).mean(0) for parts in zip(*(pair.gradients for pair in pairs), strict=True)]
        moments = torch.stack([pair.moments for pair in pairs]).sum(0)
        return RowSlopes(torch.stack([pair.loss for pair in pairs]).mean(), gradients, moments)

    def _frozen_blocks(self) -> list[nn.Module]:
        """They grow in number as layers are rounded in, at the end of a run."""
        tuned = {target.module for target in self.targets}
        holds = [not tuned.isdisjoint(block.modules()) for block in self._blocks]
        return self._blocks[: holds.index(True) if any(holds) else -1]

    def _measure_pair(self, by_row: Loss, scored: Tensor, step: Step, query: int) -> RowSlopes:
        outputs, scored = self.state["outputs"].cpu(), scored.cpu()
        shape = (len(self.targets), scored.numel(), len(outputs))
        first, second = (self.direction(step.stream(query, step.shard), shape, late).rows() for late in (False, True))
        epsilon = self._length(PERTURBATION, self.epsilon) / math.sqrt(len(self.targets) * len(outputs))
        inputs = [torch.zeros(shape[1], target.shape[1]) for target in self.targets]
        gains, boosts = torch.ones(*shape[:2], 1), _boosts(scored)

        def forth(index: int, x: Tensor, rows: Tensor | None) -> Tensor:
            target, real = self.targets[index], slice(None) if rows is None else rows.cpu()
            along = x.float() @ self.state["inputs"][target.name]["directions"].to(x.device).T
            inputs[index][real] = along.cpu()[real] * self._whitening(target)
            gains[index] = (boosts * inputs[index].norm(dim=1, keepdim=True)).clamp(1, LARGEST_GAIN)
            return epsilon * gains[index] * first[index]

        def passed(move: Callable[[int, Tensor, Tensor | None], Tensor]) -> tuple[Tensor, Tensor]:
            with self._outputs_moved(move), output_as_leaf(self._blocks[-1]) as leaves:
                total = (losses := by_row()).sum()
            if not total.requires_grad:  # a batch without labels
                return losses.float().cpu(), torch.zeros(shape[1:])
            delta = torch.autograd.grad(total, leaves)[0].flatten(0, 1).float().cpu()
            return losses.detach().float().cpu(), delta @ outputs.T

        plus, above = passed(forth)
        minus, below = passed(lambda index, *_: -epsilon * gains[index] * first[index])
        guess = (above + below) / 2  # either alone holds the loss's curvature, which the slope does not
        slopes, weights = (plus - minus) / (2 * epsilon), self._guess_weights()
        guessed = (gains * first * guess).view(len(first), len(plus), -1).sum(2)
        unexplained = (slopes - weights @ guessed).repeat_interleave(scored.numel() // len(plus))
        at_outputs = weights[:, None, None] * guess + unexplained[:, None] * second / gains
        gradients = [at_output.T @ along for at_output, along in zip(at_outputs, inputs, strict=True)]
        return RowSlopes((plus + minus).sum() / 2, gradients, guessed @ torch.cat([guessed, slopes[None]]).T)

    def _guess_weights(self) -> Tensor:
        """How much of δ reaches each target, by least squares on earlier steps. It is independent of this one's u."""
        if not (moments := self._past_moments()).any():
            return torch.zeros(len(moments))
        gram, products = moments[:, :-1].double(), moments[:, -1].double()
        # Few slopes cannot tell the targets apart, so each weight is drawn towards one that suits them all.
        common, ridge = products.sum() / gram.sum().clamp(min=1e-300), GUESS_DAMPING * gram.diagonal().mean()
        return torch.linalg.solve(gram + ridge * torch.eye(len(gram)), products + ridge * common).float()

    def _past_moments(self) -> Tensor:
        """Of the targets that are left, which are the topmost."""
        count = len(self.targets)
        return self.state.get("moments", torch.zeros(count, count + 1))[-count:, -count - 1 :].cpu()

    @contextlib.contextmanager
    def _outputs_moved(self, move: Callable[[int, Tensor, Tensor | None], Tensor]) -> Iterator[None]:
        """`move(target's index, its inputs, the rows that are not padding)` is (tokens, output directions)."""

        def product(index: int, layer: Any, x: Tensor, rows: Tensor | None) -> Tensor:
            y = layer.product(x, rows)
            return y.addmm_(move(index, x, rows).to(y), self.state["outputs"].to(y))

        with contextlib.ExitStack() as stack:
            for index, target in enumerate(self.targets):
                layer: Any = target.module
                stack.enter_context(layer.overridden(partial(product, index, layer)))
            yield

    def _whitening(self, target: Target) -> Tensor:
        """Gives each input direction the same weight, and a scored token's inputs a length of about 1."""
        spreads = self.state["inputs"][target.name]["spreads"].cpu()
        return 1 / (spreads * math.sqrt(len(spreads)))

    def _length(self, usual: float, size: float) -> float:
        """`size` is given for a weight, as it is to `QRGE2`."""
        return usual * size / (0.01 * self.weight_size) * self.state["stream_norm"]

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, Dense]]:
        if "outputs" not in self.state:
            yield from super().updates(measurements, step, learning_rate)
            return
        self.state["moments"] = GUESS_MEMORY * self._past_moments() + sum(part.moments for part in measurements)
        shards = (measurement.gradients for measurement in measurements)
        gradients = [torch.stack(parts).sum(0) for parts in zip(*shards, strict=True)]
        if norm := self._running_rms(sum(float(gradient.square().sum()) for gradient in gradients)):
            for target, gradient in zip(self.targets, gradients, strict=True):
                change = self.state["outputs"].cpu().T @ (gradient * self._whitening(target))
                yield target, Dense(change.to(target.device), -self._length(STEP, learning_rate) / norm)


def _boosts(scored: Tensor) -> Tensor:
    """For each token, the gain of its u₁ over the length of its inputs. Its u₂ is divided by the same gain.

    A token that is not scored has a small gradient, so it can be perturbed more and then adds less noise to the step:
    with these gains, all of a row's add at most what its scored tokens do.
    """
    count = scored.sum(1, keepdim=True).clamp(min=1)
    before = up_to_last(scored).sum(1, keepdim=True) - count
    return ((before.clamp(min=1) / count).sqrt() * ~scored).view(-1, 1)


ESTIMATORS["qrge2"] = QuickQRGE2
