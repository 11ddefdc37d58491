"""Runs copies of a few tokens through the upper blocks, each block straight after the real tokens.

Nothing sees a copy, so a context is needed for one block at a time. The first copy of each token is left unperturbed.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Unsupported
from hf_quzo.estimators.probe.context import Context, FixedMixing, Listener, SharedKeys
from hf_quzo.estimators.probe.token_choice import Plan
from hf_quzo.modeling.attention import real_tokens
from hf_quzo.modeling.blocks import hidden_of, residual_writers, shareable_attention, token_mixers
from hf_quzo.modeling.packing import unpacked
from hf_quzo.quant.linear import QuantLinear, quantized_layers, skipping_padding

COPIES_AT_ONCE = 512  # or three quarters of the batch's tokens, so that copies never set the peak of memory


@dataclass
class Replay:
    """A block's pass over the batch, which copies of the learnt tokens can follow."""

    block: nn.Module
    context: Context
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.autocast
    inputs: Tensor  # the block's, at the learnt tokens
    at_once: int  # the most copies in one pass

    def parts(self, tokens: int, width: int) -> Iterator[slice]:
        count = math.ceil(self.at_once / width)
        return (slice(start, start + count) for start in range(0, tokens, count))

    def run(self, hidden: Tensor, places: Tensor) -> Tensor:
        """`hidden` is (tokens, copies, features), and `places` says which of the learnt tokens those are."""
        fitted = partial(self.context.argument, part=places, width=hidden.shape[1])
        try:
            with (
                self.autocast,
                self.context.replaying(places, hidden.shape[1]),
                unpacked([self.block]),
                _rounding_differences(self.block, hidden.shape[:2]),
            ):
                options = {name: fitted(value) for name, value in self.kwargs.items()}
                return hidden_of(self.forward(hidden, *map(fitted, self.args), **options))
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # the same block has just run the batch
            if "memory" in str(error):
                raise
            raise Unsupported(f"a block cannot run copies of tokens ({type(error).__name__}: {error})") from error

    @torch.no_grad()
    def passed_on(self, pushes: Tensor, epsilon: float) -> Tensor:
        """For each learnt token, how much of a small push on its input is in its output, along that push."""
        passed, places = pushes.new_ones(len(pushes)), pushes.any(1).nonzero()[:, 0].cpu()
        for some in (places[part] for part in self.parts(len(places), 2)):
            states, along = self.inputs[some], nn.functional.normalize(pushes[some], eps=1e-30)
            lengths = epsilon * states.float().norm(dim=1)
            outputs = self.run(torch.stack([states, (states + lengths[:, None] * along).to(states)], 1), some).float()
            passed[some] = ((outputs[:, 1] - outputs[:, 0]) * along).sum(1) / lengths
        return passed


class Copies:
    latest: Replay  # of the latest block

    def __init__(self, plan: Plan, first_block: int, blocks: nn.ModuleList, overhear: Listener) -> None:
        self.plan, self.width, self.first_block, self.blocks = plan, plan.copies + 1, first_block, blocks
        self.overhear = overhear
        self.recording: nn.Module | None = None  # the upper block that is computing the real tokens
        self.running: slice | None = None  # the copied tokens whose copies it is computing
        self.real = torch.empty(0, dtype=torch.bool)  # (batch, tokens): not padding
        self.hidden = torch.empty(0)  # (copied tokens, 1 + copies, features), after the latest block

    def run_block(self, index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index < self.first_block:
            return forward(hidden, *args, **kwargs)
        block, owners, device, done = self.blocks[index], self.plan.owners, hidden.device.type, []
        inputs = hidden.flatten(0, 1)[self.plan.learnt.to(hidden.device)]
        if index == self.first_block:
            self.hidden = inputs[owners, None].repeat(1, self.width, 1)
            self.real = real_tokens([*args, kwargs.get("attention_mask")], hidden.shape[:2])
        autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        at_once = max(COPIES_AT_ONCE, math.ceil(0.75 * hidden.shape[:2].numel()))
        self.latest = Replay(block, self._context(block, hidden), forward, args, kwargs, autocast, inputs, at_once)
        with self.latest.context.recording():
            self.recording = block
            output = forward(hidden, *args, **kwargs)
            self.recording = None
        for part in self.latest.parts(len(owners), self.width):
            self.running = part
            done.append(self.latest.run(self.hidden[part], owners[part]))
        self.hidden, self.running = torch.cat(done), None
        return output

    def _context(self, block: nn.Module, hidden: Tensor) -> Context:
        if modules := shareable_attention(block):
            return SharedKeys(modules, self.plan.learnt, hidden.shape[:2], self.overhear)
        writers = residual_writers(nn.ModuleList([block]), hidden.shape[2], reads_an_encoder=True)
        return FixedMixing(token_mixers(block), list(writers), self.plan.learnt)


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
