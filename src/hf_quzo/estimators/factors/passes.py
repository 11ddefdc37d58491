"""A loss's one pass through the model: it is differentiated down to the last MLP, and its blocks can be run again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_quzo.estimators.base import Loss, Unsupported
from hf_quzo.modeling.blocks import hidden_of, token_mixers, with_hidden, wrapping
from hf_quzo.modeling.mlps import recomputing_mlp
from hf_quzo.modeling.structure import present_autocast, replaced
from hf_quzo.quant.randomness import Stream

DEVIATION_OVER_MEDIAN = 1.5  # of a normal distribution's magnitudes
Disturbance = Callable[[Tensor], Tensor]


@dataclass
class BlockCall:
    """A block with the arguments that the model gave it, but for any cache, so that it can be run on other states."""

    block: nn.Module
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.autocast

    def __call__(self, hidden: Tensor, change: Callable[[Any], Any] = lambda value: value) -> Tensor:
        """`change` is applied to each of the other arguments."""
        args = [change(value) for value in self.args]
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        with self.autocast:
            return hidden_of(self.forward(hidden, *args, **kwargs))


@dataclass
class Trace:
    """What a pass leaves behind. Lists go from the lowest tuned block up, and gradients are (batch, tokens, width)."""

    calls: list[BlockCall] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)  # of each block. Those above the lowest are in half precision.
    loss: Tensor = field(init=False)
    at_output: Tensor = field(init=False)  # the loss's gradient at the last block's output
    below_last_mlp: Tensor = field(init=False)  # the same in the residual stream, before the last MLP


def with_noise(size: float, stream: Stream, hidden: Tensor) -> Tensor:
    """Relative to each token's median feature, since a few features are far larger than the rest."""
    if not size:
        return hidden
    deviation = hidden.abs().median(2, keepdim=True).values * DEVIATION_OVER_MEDIAN
    return hidden + size * deviation * stream.signs(hidden.shape).to(hidden)


def trace_loss(loss: Loss, blocks: nn.ModuleList, lowest: int, disturb: Disturbance) -> Trace:
    """`disturb` changes the tuned blocks' input. Passes under `no_grad`, such as a reference's, are left alone."""
    trace = Trace()
    leaves: list[Tensor] = []

    def run_block(index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(hidden, *args, **kwargs)
        if leaves:
            raise Unsupported("the loss runs the model more than once")
        if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
            raise Unsupported("the loss reads the model's inner states")
        if index >= lowest:
            trace.calls.append(_block_call(blocks[index], forward, hidden.device, args, kwargs))
        if index == lowest:
            hidden = disturb(hidden)
            trace.inputs.append(hidden.detach())
        elif index > lowest:
            trace.inputs.append(hidden.detach().to(_compact(hidden.dtype)))
        if index < len(blocks) - 1:
            with torch.no_grad():
                return forward(hidden, *args, **kwargs)
        output, leaves[:] = _run_last_block(blocks[index], partial(_on, forward, args, kwargs), hidden)
        return output

    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(wrapping(block, partial(run_block, index)))
        stack.enter_context(torch.enable_grad())
        value = _differentiable(loss)
    if not leaves or not value.requires_grad:
        raise Unsupported("the loss is not a differentiable function of the model's output")
    below, above = torch.autograd.grad(value, leaves, allow_unused=True)
    trace.loss = value.detach().float()
    trace.at_output = torch.zeros_like(leaves[1]) if above is None else above
    trace.below_last_mlp = trace.at_output if below is None else below
    return trace


def _compact(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype.itemsize > 2 else dtype


def _on(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Any:
    return forward(hidden, *args, **kwargs)


def _block_call(
    block: nn.Module, forward: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BlockCall:
    def without_cache(value: Any) -> Any:
        return None if isinstance(value, Cache) else value

    named = {name: without_cache(value) for name, value in kwargs.items()}
    return BlockCall(block, forward, tuple(map(without_cache, args)), named, present_autocast(device))


def _run_last_block(block: nn.Module, forward: Callable[[Tensor], Any], hidden: Tensor) -> tuple[Any, list[Tensor]]:
    """Returns its output, and the tensors at which to take the gradients below its MLP and above it."""
    mixers = token_mixers(block)
    below = hidden.detach().requires_grad_(bool(mixers))  # without a known mixer, nothing tells its sublayers apart
    with _without_gradients(mixers), recomputing_mlp(block):
        output = forward(below)
    above = hidden_of(output).requires_grad_()
    return with_hidden(output, above.clone()), [below if mixers else above, above]


@contextlib.contextmanager
def _without_gradients(modules: list[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced(module, "forward", torch.no_grad()(module.forward)))
        yield


def _differentiable(loss: Loss) -> Tensor:
    try:
        return loss()
    except RuntimeError as error:
        if "requires grad" not in str(error):
            raise
        raise Unsupported(f"the loss leaves torch ({type(error).__name__}: {error})") from error
