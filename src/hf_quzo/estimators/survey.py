"""Finds, on a run's first batches, the few input and output directions in which a layer is worth changing."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import BatchLoss, Loss
from hf_quzo.modeling.blocks import hidden_of, with_hidden
from hf_quzo.modeling.packing import unpacked
from hf_quzo.modeling.rows import up_to_last
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.randomness import Stream

TOKENS, TOKENS_A_BATCH = 256, 64
GRADIENT_ENERGY, MOST_OUTPUTS = 0.99, 32
QUIET_DAMPING = 0.03
LEAST_SPREAD = 0.02  # of the strongest direction's, so that whitening does not blow up one that the sample lacks


@contextlib.contextmanager
def output_as_leaf(block: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that receives the last block's output, from which autograd runs through the head alone."""
    leaves: list[Tensor] = []

    def cut(_block: nn.Module, _inputs: Any, output: Any) -> Any:
        leaves.append(hidden_of(output).detach().requires_grad_())
        return with_hidden(output, leaves[-1])

    with torch.enable_grad(), block.register_forward_hook(cut):
        yield leaves


class Survey:
    """A sample of what `layers` of the `upper` blocks read.

    Attributes:
        by_row: Whether each batch has given its rows' losses and its scored tokens, and each layer has read all of its
            tokens just once. The sample is then of scored tokens, and has the loss's gradient at the last block.
    """

    def __init__(self, upper: list[nn.Module], layers: dict[str, QuantLinear], by_row: bool) -> None:
        self.upper, self.layers, self.by_row = upper, layers, by_row
        self._inputs: dict[str, list[Tensor]] = {name: [] for name in layers}
        self._unscored: dict[str, list[Tensor]] = {name: [] for name in layers}
        self._gradients, self._norms = list[Tensor](), list[Tensor]()

    @property
    def tokens(self) -> int:
        """As many as the layer that has read the most, since an expert may read few."""
        return max(sum(map(len, parts)) for parts in self._inputs.values())

    def take(self, loss: Loss, stream: Stream) -> None:
        if self.by_row and not (isinstance(loss, BatchLoss) and self._take_scored(loss, stream)):
            self.by_row = False
        if not self.by_row:
            self._take_any(loss, stream)

    def _take_scored(self, loss: BatchLoss, stream: Stream) -> bool:
        if loss.scored is None or loss.by_row is None:
            return False
        scored, shape = loss.scored.cpu(), loss.scored.shape
        chosen = _some(scored, TOKENS_A_BATCH, stream)
        others = _some(up_to_last(scored) & ~scored, 2 * len(chosen), stream)
        read: dict[str, list[Tensor | None]] = {name: [] for name in self.layers}
        streams: list[Tensor] = []

        def keep(name: str, _layer: nn.Module, arguments: tuple[Tensor]) -> None:
            x = arguments[0].flatten(0, -2)
            read[name].append(x[torch.cat([chosen, others])].cpu().bfloat16() if len(x) == shape.numel() else None)

        def keep_stream(_block: nn.Module, _inputs: Any, output: Any) -> None:
            streams.append(hidden_of(output))

        with contextlib.ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            stack.enter_context(self.upper[0].register_forward_hook(keep_stream))
            stack.enter_context(unpacked(self.upper))
            leaves = stack.enter_context(output_as_leaf(self.upper[-1]))
            losses = loss.by_row()
            total = losses.sum()
        inputs = {name: parts[0] for name, parts in read.items() if len(parts) == 1 and parts[0] is not None}
        if len(inputs) < len(read) or leaves[0].shape[:2] != shape or shape[0] % len(losses):
            return False
        if not len(chosen) or not total.isfinite():
            return True
        if not total.requires_grad:
            return False
        if not self._gradients:  # a subclass may have changed the loss and inherited its rows'
            with torch.no_grad():
                if not torch.isclose(loss(), total, rtol=1e-2):
                    return False
        if not (gradients := torch.autograd.grad(total, leaves)[0].flatten(0, 1)[chosen]).any():
            return True
        for name, x in inputs.items():
            self._inputs[name].append(x[: len(chosen)])
            self._unscored[name].append(x[len(chosen) :])
        self._gradients.append(gradients.float().cpu())
        self._norms.append(streams[0].flatten(0, 1)[chosen].float().norm(dim=1).cpu())
        return True

    @torch.no_grad()
    def _take_any(self, loss: Loss, stream: Stream) -> None:
        def keep(name: str, layer: QuantLinear, arguments: tuple[Tensor]) -> None:
            x, real = arguments[0].flatten(0, -2), layer.real_tokens
            x = x[real[1].to(x.device)] if real is not None and arguments[0].shape[:-1] == real[0] else x
            x = nn.functional.normalize(x[stream.permutation(len(x))[:TOKENS_A_BATCH]].float(), dim=1)
            if sum(map(len, self._inputs[name])) < TOKENS:
                self._inputs[name].append(x[x.isfinite().all(1)].cpu().bfloat16())

        with contextlib.ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
            loss()

    def strong_inputs(self, name: str, rank: int) -> dict[str, Tensor] | None:
        """None for a layer that read nothing. Otherwise, with a row for each direction:

        strongest: The inputs' principal directions.
        directions: Those, less what tokens that are not scored have much of. They have length 1.
        spreads: The RMS of the inputs along each of `directions`.
        """
        if not sum(map(len, self._inputs[name])):
            return None
        x, layer = torch.cat(self._inputs[name]).float(), self.layers[name]
        strongest = directions = torch.linalg.svd(x.T, full_matrices=False).U.T[: min(rank, layer.out_features)].clone()
        if layer.pending_right is not None:  # from the run whose checkpoint this model is
            directions = layer.pending_right.float().cpu()
        elif self.by_row and (others := torch.cat(self._unscored[name]).float()).any():
            gram = others @ others.T
            gram.diagonal().add_(QUIET_DAMPING * gram.diagonal().median() + 1e-4 * gram.diagonal().max())
            quiet = strongest - torch.linalg.solve(gram, others @ strongest.T).T @ others
            directions = nn.functional.normalize(torch.linalg.svd(x @ quiet.T, full_matrices=False).Vh @ quiet)
        spreads = (x @ directions.T).square().mean(0).sqrt()
        spreads = spreads.clamp(min=LEAST_SPREAD * spreads.max() + 1e-12)
        return {"strongest": strongest.half(), "directions": directions, "spreads": spreads}

    def strong_outputs(self) -> Tensor:
        """Unit directions of the residual stream that hold nearly all of the loss's gradient at the last block."""
        _, values, directions = torch.linalg.svd(nn.functional.normalize(torch.cat(self._gradients)), False)
        energy = values.square().cumsum(0)
        return directions[: min(int((energy < GRADIENT_ENERGY * energy[-1]).sum()) + 1, MOST_OUTPUTS)].clone()

    def stream_norm(self) -> float:
        """The typical length of a scored token's residual stream, after the lowest tuned block."""
        return float(torch.cat(self._norms).median())


def _some(mask: Tensor, count: int, stream: Stream) -> Tensor:
    """Up to `count` of the places where `mask` is set, flattened."""
    places = mask.flatten().nonzero()[:, 0]
    return places[stream.permutation(len(places))[:count]]
