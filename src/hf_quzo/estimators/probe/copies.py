"""Runs perturbed copies of a few tokens through a block, straight after the real tokens.

Nothing attends to a copy. The first copy of each token is left unperturbed, and the others are compared with it.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Unsupported
from hf_quzo.estimators.factors.passes import BlockCall
from hf_quzo.estimators.factors.whitening import TINY
from hf_quzo.estimators.probe.context import Context, FixedMixing, SharedKeys
from hf_quzo.modeling.blocks import residual_writers, shareable_attention, token_mixers
from hf_quzo.modeling.packing import unpacked
from hf_quzo.quant.linear import QuantLinear, quantized_layers, skipping_padding
from hf_quzo.quant.randomness import Stream


class Copies:
    """Each of `tokens`, which index the flattened batch `hidden`, as itself and as `count` copies h + ε·RMS(h)·ξ.

    Attributes:
        signs: ξ, as (tokens, count, width). Random signs are exact on any grid, so Q-RGE2's two roundings coincide.
    """

    def __init__(self, hidden: Tensor, tokens: Tensor, count: int, epsilon: float, stream: Stream) -> None:
        self._tokens = tokens
        originals = self._originals(hidden)[:, None].float()
        self.signs = stream.signs((len(tokens), count, hidden.shape[2])).to(hidden.device)
        self._sizes = epsilon * originals.square().mean(2, keepdim=True).sqrt() + TINY
        self._states = torch.cat([originals, originals + self._sizes * self.signs], 1).to(hidden.dtype)

    def follow(self, call: BlockCall, run_batch: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        """Run the batch through a block with `run_batch`, and then the copies. Returns the batch's output."""
        context = self._context(call.block, hidden)
        with context.recording():
            output = run_batch(hidden)
        width = self._states.shape[1]
        try:
            with (
                torch.no_grad(),
                context.replaying(width),
                unpacked([call.block]),
                _rounding_differences(call.block, self._states.shape[:2]),
            ):
                self._states = call(self._states, partial(context.argument, width=width))
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # the same block has just run the batch
            if "memory" in str(error):
                raise
            raise Unsupported(f"a block cannot run copies of tokens ({type(error).__name__}: {error})") from error
        return output

    def responses(self) -> Tensor:
        """What has become of each ξ."""
        states = self._states.float()
        return (states[:, 1:] - states[:, :1]) / self._sizes.to(states.device)

    def mismatch(self, hidden: Tensor) -> float:
        """The most by which an unperturbed copy differs from its token in the batch's states, relative."""
        originals = self._originals(hidden).float()
        return float(((self._states[:, 0] - originals).norm(dim=1) / (originals.norm(dim=1) + TINY)).max())

    def _originals(self, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1)[self._tokens.to(hidden.device)]

    def _context(self, block: nn.Module, hidden: Tensor) -> Context:
        if modules := shareable_attention(block):
            return SharedKeys(modules, self._tokens, hidden.shape[:2])
        writers = residual_writers(nn.ModuleList([block]), hidden.shape[2], reads_an_encoder=True)
        return FixedMixing(token_mixers(block), list(writers), self._tokens)


@contextlib.contextmanager
def _rounding_differences(block: nn.Module, shape: torch.Size) -> Iterator[None]:
    """Rounding each copy's activations on its own would drown its perturbation: y_copy = y + W·Q(x_copy − x)."""

    def product(layer: QuantLinear, x: Tensor, rows: Tensor | None) -> Tensor:
        if len(x) != shape.numel():
            return layer.product(x, rows)
        copies = x.unflatten(0, shape)
        differences = copies - copies[:, :1]
        differences[:, 0] = copies[:, 0]
        y = layer.product(differences.flatten(0, 1)).unflatten(0, shape)
        y[:, 1:] += y[:, :1]
        return y.flatten(0, 1)

    with contextlib.ExitStack() as stack:
        stack.enter_context(skipping_padding(block, None))
        for layer in quantized_layers(block).values():
            if layer.rounds_activations:
                stack.enter_context(layer.overridden(partial(product, layer)))
        yield
