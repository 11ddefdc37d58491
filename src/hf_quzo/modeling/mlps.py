"""An MLP treats each token alone and holds a block's widest tensors, so it is run on a few tokens at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.packing import needs_every_token
from hf_quzo.modeling.rows import DEVICE_FACTOR
from hf_quzo.modeling.structure import present_autocast, replaced

CHUNK = 512  # tokens
Forward = Callable[[Tensor], Tensor]


def plain_mlp(block: nn.Module) -> nn.Module | None:
    """The block's MLP, if it maps states to states and that is all: it has no router and adds no residual."""
    mlp = block._modules.get("mlp")
    if mlp is None or not type(mlp).__name__.endswith("MLP"):
        return None
    reads_states_alone = len(inspect.signature(type(mlp).forward).parameters) == 2
    has_experts = any("expert" in name for name, _ in mlp.named_children())
    return mlp if reads_states_alone and not has_experts else None


def chunk_size(x: Tensor) -> int:
    return CHUNK if x.is_cpu else CHUNK * DEVICE_FACTOR


def in_chunks(forward: Forward, x: Tensor) -> Tensor:
    tokens = x.flatten(0, -2)
    if len(tokens) <= chunk_size(x):
        return forward(x)
    count = -(-len(tokens) // chunk_size(x))
    return torch.cat([forward(chunk[None])[0] for chunk in tokens.chunk(count)]).unflatten(0, x.shape[:-1])


@contextlib.contextmanager
def chunking_mlps(model: nn.Module, inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """For one pass over these inputs. Where a graph is built it would keep every chunk, so nothing changes there."""

    def run(block: nn.Module, forward: Forward, x: Tensor) -> Tensor:
        is_whole = torch.is_grad_enabled() or needs_every_token(block)
        return forward(x) if is_whole else in_chunks(forward, x)

    is_long = "input_ids" in inputs and inputs["input_ids"].numel() > CHUNK
    with contextlib.ExitStack() as stack:
        for block in (find_blocks(model) or ()) if is_long else ():
            if (mlp := plain_mlp(block)) is not None:
                stack.enter_context(replaced(mlp, "forward", partial(run, block, mlp.forward)))
        yield


def recomputing_mlp(block: nn.Module) -> contextlib.AbstractContextManager[None]:
    """The MLP keeps only its input for the backward pass, which runs it again on the tokens that have a gradient."""
    if (mlp := plain_mlp(block)) is None:
        return contextlib.nullcontext()
    forward = mlp.forward

    def run(x: Tensor) -> Tensor:
        return _Recomputed.apply(x if x.requires_grad else x.detach().requires_grad_(), forward)

    return replaced(mlp, "forward", run)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Forward) -> Tensor:
        ctx.save_for_backward(x)
        ctx.run = forward
        ctx.autocast = present_autocast(x.device)
        return in_chunks(forward, x).detach()  # and so no view, which a block could not add to in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        tokens = x.detach().flatten(0, -2)
        gradient = gradient.flatten(0, -2)
        result = torch.zeros_like(tokens)
        for rows in gradient.any(1).nonzero()[:, 0].split(chunk_size(x)):
            if not len(rows):
                continue
            chunk = tokens[rows][None].requires_grad_()
            with torch.enable_grad(), ctx.autocast:
                output = ctx.run(chunk)
            output.backward(gradient[rows][None])
            result[rows] = chunk.grad[0]
        return result.view(x.shape), None
