"""Runs copies of a few tokens through the upper blocks, each block straight after the real tokens.

Nothing sees a copy, so a context is needed for one block at a time. The first copy of each token is left unperturbed.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Unsupported
from hf_quzo.estimators.probe.context import Context, FixedMixing, Listener, SharedKeys
from hf_quzo.modeling.attention import real_tokens
from hf_quzo.modeling.blocks import hidden_of, residual_writers, shareable_attention, token_mixers
from hf_quzo.modeling.packing import unpacked
from hf_quzo.quant.linear import QuantLinear, quantized_layers, skipping_padding

COPIES_AT_ONCE = 512  # or three quarters of the batch's tokens, so that copies never set the peak of memory


class Copies:
    def __init__(
        self, sources: Tensor, count: int, first_block: int, blocks: nn.ModuleList, overhear: Listener
    ) -> None:
        """`sources` are indices into the flattened batch."""
        self.sources, self.width, self.first_block, self.blocks = sources, count + 1, first_block, blocks
        self.overhear = overhear
        self.recording: nn.Module | None = None  # the upper block that is computing the real tokens
        self.running = False  # whether it is computing the copies
        self.part = slice(None)  # the tokens whose copies those are
        self.real = torch.empty(0, dtype=torch.bool)  # (batch, tokens): not padding
        self.hidden = torch.empty(0)  # (tokens, 1 + count, features), after the latest block

    def run_block(self, index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index < self.first_block:
            return forward(hidden, *args, **kwargs)
        if index == self.first_block:
            self.hidden = hidden.flatten(0, 1)[self.sources.to(hidden.device), None].repeat(1, self.width, 1)
            self.real = real_tokens([*args, kwargs.get("attention_mask")], hidden.shape[:2])
        block, done = self.blocks[index], []
        context = self._context(block, hidden)
        with context.recording():
            self.recording = block
            output = forward(hidden, *args, **kwargs)
            self.recording = None
        at_once = math.ceil(max(COPIES_AT_ONCE, 0.75 * hidden.shape[:2].numel()) / self.width)
        for part in (slice(start, start + at_once) for start in range(0, len(self.sources), at_once)):
            with self._running(part), context.replaying(part), unpacked([block]), self._rounding_differences(block):
                options = {name: context.argument(value, part) for name, value in kwargs.items()}
                done.append(
                    hidden_of(forward(self.hidden[part], *(context.argument(a, part) for a in args), **options))
                )
        self.hidden = torch.cat(done)
        return output

    def _context(self, block: nn.Module, hidden: Tensor) -> Context:
        if modules := shareable_attention(block):
            return SharedKeys(modules, self.sources, self.width, hidden.shape[:2], self.overhear)
        writers = residual_writers(nn.ModuleList([block]), hidden.shape[2], reads_an_encoder=True)
        return FixedMixing(token_mixers(block), list(writers), self.sources, self.width)

    @contextlib.contextmanager
    def _rounding_differences(self, block: nn.Module) -> Iterator[None]:
        """Rounding each copy's activations on its own would drown its perturbation: y_copy = y + W·Q(x_copy − x)."""

        def product(layer: QuantLinear, x: Tensor, rows: Tensor | None) -> Tensor:
            if len(x) != len(self.sources[self.part]) * self.width:
                return layer.product(x, rows)
            copies = x.view(-1, self.width, x.shape[1])
            differences = copies - copies[:, :1]
            differences[:, 0] = copies[:, 0]
            y = layer.product(differences.flatten(0, 1)).view(len(copies), self.width, -1)
            y[:, 1:] += y[:, :1]
            return y.flatten(0, 1)

        with contextlib.ExitStack() as stack:
            stack.enter_context(skipping_padding(block, None))
            for layer in quantized_layers(block).values():
                if layer.rounds_activations:
                    stack.enter_context(layer.overridden(partial(product, layer)))
            yield

    @contextlib.contextmanager
    def _running(self, part: slice) -> Iterator[None]:
        self.running, self.part = True, part
        try:
            yield
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # the same block has just run the batch
            if "memory" in str(error):
                raise
            raise Unsupported(f"a block cannot run copies of tokens ({type(error).__name__}: {error})") from error
        self.running, self.part = False, slice(None)
