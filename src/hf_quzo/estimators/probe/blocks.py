"""Finds a model's blocks, and takes over the one pass through them that the loss depends on."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo import scoring
from hf_quzo.estimators.base import Loss, Unsupported
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.structure import body_of, without_peft

# (index of the block, its own forward, hidden states, *its other arguments) to hidden states
BlockRunner = Callable[..., Tensor]


def find_blocks(model: nn.Module) -> nn.ModuleList:
    config = getattr(without_peft(model), "config", None)
    if config is None or config.is_encoder_decoder:
        raise Unsupported("the model is not a causal or a masked transformers model")
    depth = getattr(config.get_text_config(), "num_hidden_layers", None)
    stacks = [part for part in body_of(model).modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    if not stacks:
        raise Unsupported("the model's blocks are not one stack")
    return max(stacks, key=lambda stack: sum(1 for _ in stack.modules()))


@contextlib.contextmanager
def taken_over(blocks: nn.ModuleList, run: BlockRunner) -> Iterator[list[Tensor]]:
    """Yields a list that receives the last block's output, as the leaf at which autograd starts.

    Passes under `no_grad`, such as a reference model's, are left alone.
    """
    leaves: list[Tensor] = []

    def forward(index: int, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return own(*args, **kwargs)
        if leaves:
            raise Unsupported("the loss runs the model more than once")
        if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
            raise Unsupported("the loss reads the model's inner states")
        hidden, *rest = args or (kwargs.pop("hidden_states"),)
        with torch.no_grad():
            output = run(index, own, hidden, *rest, **kwargs)
        if index == len(blocks) - 1:
            leaves.append(output := output.detach().requires_grad_())
        return output

    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(scoring.replaced_forward(block, partial(forward, index, block.forward)))
        stack.enter_context(torch.enable_grad())
        yield leaves


def gradients(value: Tensor, leaves: list[Tensor], others: list[Tensor]) -> tuple[Tensor, ...]:
    if not leaves or not value.requires_grad:
        raise Unsupported("the loss is not a differentiable function of the model's output")
    return torch.autograd.grad(value, [*leaves, *others], materialize_grads=True)


class _Announced(Exception):
    def __init__(self, scored: Tensor) -> None:
        self.scored = scored


def locate_scored(blocks: nn.ModuleList, loss: Loss) -> Tensor:
    """A (batch, tokens) mask of the positions whose output enters the loss. No block is computed.

    A loss from `hf_quzo.scoring` announces them. Any other is differentiated once with noise for the blocks' output.
    """

    def skip(index: int, _own: Any, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        if (positions := scoring.scored_positions()) is not None:
            scored = torch.zeros(hidden.shape[:2], dtype=torch.bool)
            scored[tuple(part.cpu() for part in positions)] = True
            raise _Announced(scored)
        return Stream("locate", device=hidden.device).normal(hidden.shape).to(hidden) if index == 0 else hidden

    try:
        with taken_over(blocks, skip) as leaves:
            return gradients(loss(), leaves, [])[0].ne(0).any(2).cpu()
    except _Announced as announcement:
        return announcement.scored
