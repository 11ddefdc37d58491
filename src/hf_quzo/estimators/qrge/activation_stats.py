"""Finds, on a run's first batches, the few input and output directions in which a layer is worth changing."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import BatchLoss, Loss, Step
from hf_quzo.estimators.qrge.block_cache import can_cache
from hf_quzo.modeling.blocks import hidden_of, with_hidden
from hf_quzo.modeling.packing import unpacked
from hf_quzo.modeling.rows import up_to_last
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.randomness import Stream

SAMPLE_TOKENS = 256
TOKENS_PER_BATCH = 64
GRADIENT_ENERGY = 0.99  # the share of the squared gradient that the output directions hold
MAX_OUTPUTS = 32
UNSCORED_DAMPING = 0.03
MIN_SPREAD = 0.02  # of the strongest direction's, so that whitening does not blow up one that the sample lacks


class InputDirections(TypedDict):
    """Of one layer, with a row for each direction. Checkpoints hold these keys."""

    strongest: Tensor  # the principal components of its inputs
    directions: Tensor  # those, less what tokens that are not scored have much of, with length 1
    spreads: Tensor  # the RMS of the inputs along each of `directions`


@contextlib.contextmanager
def output_as_leaf(block: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that receives the last block's output, from which autograd runs through the head alone."""
    leaves: list[Tensor] = []

    def cut(_block: nn.Module, _inputs: Any, output: Any) -> Any:
        leaves.append(hidden_of(output).detach().requires_grad_())
        return with_hidden(output, leaves[-1])

    with torch.enable_grad(), block.register_forward_hook(cut):
        yield leaves


class ActivationStats:
    """A sample of what the layers to be tuned read.

    Args:
        lower: The blocks that stay frozen.
        upper: The blocks above them.
        layers: Those to be tuned, all in `upper`, by name.
        by_row: Whether to try for a sample of scored tokens, with the loss's gradient at the last block.

    Attributes:
        by_row: Stays True while each batch gives its rows' losses and its scored tokens, and each layer reads all of
            its tokens just once.
        caches_lower: Whether `lower` can run once for all passes. None until a batch has shown it.
    """

    def __init__(
        self, lower: list[nn.Module], upper: list[nn.Module], layers: dict[str, QuantLinear], by_row: bool
    ) -> None:
        self.lower = lower
        self.upper = upper
        self.layers = layers
        self.by_row = by_row
        self.caches_lower: bool | None = None
        self.clear()

    def clear(self) -> None:
        """Free the sample."""
        self._inputs: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        self._unscored: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        self._gradients: list[Tensor] = []
        self._norms: list[Tensor] = []

    @property
    def tokens(self) -> int:
        """As many as the layer that has read the most, since an expert may read few."""
        return max(self._tokens_of(name) for name in self.layers)

    @property
    def is_complete(self) -> bool:
        return self.tokens >= SAMPLE_TOKENS

    def _tokens_of(self, name: str) -> int:
        return sum(len(part) for part in self._inputs[name])

    def observe(self, loss: Loss, step: Step) -> None:
        """Add some of one batch's tokens to the sample."""
        stream = step.stream("survey")  # another key would draw other tokens for the same seed
        if self.by_row:
            self.by_row = self._sample_scored(loss, stream)
        if not self.by_row:
            self._sample_any(loss, stream)
        if self.caches_lower is None and self.tokens:
            self.caches_lower = can_cache(self.lower, loss)

    def _sample_scored(self, loss: Loss, stream: Stream) -> bool:
        """False if the loss is not known row by row. A batch without labels adds nothing, and shows nothing."""
        if not isinstance(loss, BatchLoss) or loss.scored is None or loss.by_row is None:
            return False
        scored = loss.scored.cpu()
        chosen = _random_places(scored, TOKENS_PER_BATCH, stream)
        unscored = _random_places(up_to_last(scored) & ~scored, 2 * len(chosen), stream)
        recording = self._recording(torch.cat([chosen, unscored]), scored.numel())
        with recording as (calls, residuals), unpacked(self.upper), output_as_leaf(self.upper[-1]) as leaves:
            losses = loss.by_row()
            total = losses.sum()
        inputs = {name: read[0] for name, read in calls.items() if len(read) == 1 and read[0] is not None}
        if len(inputs) < len(calls) or leaves[0].shape[:2] != scored.shape or len(scored) % len(losses):
            return False
        if not len(chosen) or not total.isfinite():
            return True
        if not total.requires_grad:
            return False
        if not self._gradients:  # a subclass may have changed the loss and inherited its rows'
            with torch.no_grad():
                if not torch.isclose(loss(), total, rtol=1e-2):
                    return False
        gradients = torch.autograd.grad(total, leaves)[0].flatten(0, 1)[chosen]
        if not gradients.any():
            return True
        for name, x in inputs.items():
            self._inputs[name].append(x[: len(chosen)])
            self._unscored[name].append(x[len(chosen) :])
        self._gradients.append(gradients.float().cpu())
        self._norms.append(residuals[0].flatten(0, 1)[chosen].float().norm(dim=1).cpu())
        return True

    @contextlib.contextmanager
    def _recording(self, places: Tensor, tokens: int) -> Iterator[tuple[dict[str, list[Tensor | None]], list[Tensor]]]:
        """Yields each layer's inputs at `places`, call by call, and the outputs of the lowest tuned block.

        A call that does not read all of the batch's `tokens` gives None.
        """
        calls: dict[str, list[Tensor | None]] = {name: [] for name in self.layers}
        residuals: list[Tensor] = []

        def keep_inputs(name: str, _layer: nn.Module, arguments: tuple[Tensor]) -> None:
            x = arguments[0].flatten(0, -2)
            calls[name].append(x[places].cpu().bfloat16() if len(x) == tokens else None)

        def keep_residual(_block: nn.Module, _inputs: Any, output: Any) -> None:
            residuals.append(hidden_of(output))

        with contextlib.ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(keep_inputs, name)))
            stack.enter_context(self.upper[0].register_forward_hook(keep_residual))
            yield calls, residuals

    @torch.no_grad()
    def _sample_any(self, loss: Loss, stream: Stream) -> None:
        def keep_inputs(name: str, layer: QuantLinear, arguments: tuple[Tensor]) -> None:
            x = arguments[0].flatten(0, -2)
            if layer.real_tokens is not None:
                shape, not_padding = layer.real_tokens
                if arguments[0].shape[:-1] == shape:
                    x = x[not_padding.to(x.device)]
            chosen = stream.permutation(len(x))[:TOKENS_PER_BATCH]
            x = nn.functional.normalize(x[chosen].float(), dim=1)
            if self._tokens_of(name) < SAMPLE_TOKENS:
                self._inputs[name].append(x[x.isfinite().all(1)].cpu().bfloat16())

        with contextlib.ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(keep_inputs, name)))
            loss()

    def input_directions(self, rank: int) -> dict[str, InputDirections]:
        """Up to `rank` for each layer that has read anything."""
        return {name: self._directions_of(name, rank) for name in self.layers if self._tokens_of(name)}

    def _directions_of(self, name: str, rank: int) -> InputDirections:
        layer = self.layers[name]
        x = torch.cat(self._inputs[name]).float()
        rank = min(rank, layer.out_features)
        components = torch.linalg.svd(x.T, full_matrices=False).U.T[:rank].clone()
        if layer.pending_right is not None:  # from the run whose checkpoint this model is
            directions = layer.pending_right.float().cpu()
        elif self.by_row:
            directions = _away_from_unscored(components, x, torch.cat(self._unscored[name]).float())
        else:
            directions = components
        spreads = (x @ directions.T).square().mean(0).sqrt()
        spreads = spreads.clamp(min=MIN_SPREAD * spreads.max() + 1e-12)
        return {"strongest": components.half(), "directions": directions, "spreads": spreads}

    def output_directions(self) -> Tensor:
        """Unit directions of the residual stream that hold nearly all of the loss's gradient at the last block."""
        gradients = nn.functional.normalize(torch.cat(self._gradients))
        _, values, components = torch.linalg.svd(gradients, full_matrices=False)
        energy = values.square().cumsum(0)
        needed = int((energy < GRADIENT_ENERGY * energy[-1]).sum()) + 1
        return components[: min(needed, MAX_OUTPUTS)].clone()

    def stream_norm(self) -> float:
        """The typical length of a scored token's residual stream, after the lowest tuned block."""
        return float(torch.cat(self._norms).median())


def _away_from_unscored(components: Tensor, scored: Tensor, unscored: Tensor) -> Tensor:
    """`components` less their ridge fit by the `unscored` inputs, turned so that `scored` inputs are uncorrelated."""
    if not unscored.any():
        return components
    gram = unscored @ unscored.T
    gram.diagonal().add_(UNSCORED_DAMPING * gram.diagonal().median() + 1e-4 * gram.diagonal().max())
    remainder = components - torch.linalg.solve(gram, unscored @ components.T).T @ unscored
    rotation = torch.linalg.svd(scored @ remainder.T, full_matrices=False).Vh
    return nn.functional.normalize(rotation @ remainder)


def _random_places(mask: Tensor, count: int, stream: Stream) -> Tensor:
    """Up to `count` of the places where `mask` is set, flattened."""
    places = mask.flatten().nonzero()[:, 0]
    return places[stream.permutation(len(places))[:count]]
