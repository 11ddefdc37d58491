"""Takes over the one pass through the blocks that the loss depends on, so that autograd never enters a block."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import BatchLoss, Loss, Unsupported
from hf_quzo.modeling.blocks import hidden_of, with_hidden, wrapping
from hf_quzo.quant.randomness import Stream

# (index of the block, its own forward, hidden states, *its other arguments) to hidden states
BlockRunner = Callable[..., Any]


@contextlib.contextmanager
def taken_over(blocks: nn.ModuleList, run: BlockRunner) -> Iterator[list[Tensor]]:
    """Yields a list that receives the last block's output, as the leaf at which autograd starts.

    Passes under `no_grad`, such as a reference model's, are left alone.
    """
    leaves: list[Tensor] = []

    def forward(index: int, own: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return own(hidden, *args, **kwargs)
        if leaves:
            raise Unsupported("the loss runs the model more than once")
        if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
            raise Unsupported("the loss reads the model's inner states")
        with torch.no_grad():
            output = run(index, own, hidden, *args, **kwargs)
        if index == len(blocks) - 1:
            leaves.append(hidden_of(output).detach().requires_grad_())
            return with_hidden(output, leaves[0])
        return output

    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(wrapping(block, partial(forward, index)))
        stack.enter_context(torch.enable_grad())
        yield leaves


def gradients(loss: Loss, leaves: list[Tensor], others: Callable[[], list[Tensor]]) -> tuple[Tensor, ...]:
    """Compute the loss. Returns it, its gradient at the last block's output, and those at the `others` that it made."""
    try:
        value = loss()
    except RuntimeError as error:
        if "requires grad" not in str(error):
            raise
        raise Unsupported(f"the loss leaves torch ({type(error).__name__}: {error})") from error
    if not leaves or not value.requires_grad:
        raise Unsupported("the loss is not a differentiable function of the model's output")
    return value.detach().float(), *torch.autograd.grad(value, [*leaves, *others()], materialize_grads=True)


def locate_scored(blocks: nn.ModuleList, loss: Loss) -> Tensor:
    """A (batch, tokens) mask of the positions whose output enters the loss. One block at most is computed.

    Unless the loss knows them, it is differentiated once with noise for the blocks' output.
    """
    if isinstance(loss, BatchLoss) and loss.scored is not None:
        return loss.scored.cpu()

    extras: list[Any] = []  # what a block returns besides, which only running one shows

    def skip(index: int, own: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if index == 0:
            output = own(hidden, *args, **kwargs)
            extras.append(None if isinstance(output, Tensor) else output[1:])
            hidden = Stream("locate", device=hidden.device).normal(hidden.shape).to(hidden)
        return hidden if extras[0] is None else (hidden, *extras[0])

    with taken_over(blocks, skip) as leaves:
        return gradients(loss, leaves, list)[1].ne(0).any(2).cpu()
