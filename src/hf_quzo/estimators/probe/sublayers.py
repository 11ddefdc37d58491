"""Runs a block so that each of its sublayers is differentiated alone."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Unsupported
from hf_quzo.estimators.factors.passes import BlockCall
from hf_quzo.modeling.mlps import Forward, chunk_size, plain_mlp
from hf_quzo.modeling.packing import packing_of
from hf_quzo.modeling.structure import replaced


def run_sublayers(call: BlockCall, signals: dict[nn.Module, Tensor], tokens: Tensor, hidden: Tensor) -> Tensor:
    """A sublayer's graph ends at its last layer, so no gradient passes to another.

    Args:
        call: The block.
        signals: For the last layer of each sublayer, what stands for the gradient at its output: (tokens, width).
        tokens: Where those belong in the flattened batch.
        hidden: The block's input.

    Returns:
        The block's output, which is meaningful at `tokens` only.
    """

    def rows_in(states: Tensor) -> Tensor:
        packing = packing_of(call.block)
        computed = hidden.shape[:2].numel() if packing is None else len(packing.kept)
        if states.shape[:-1].numel() != computed:
            raise Unsupported("some tuned layers do not see every token")
        return (tokens if packing is None else packing.place.flatten()[tokens]).to(states.device)

    def differentiate(signal: Tensor, _layer: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        gradient = torch.zeros_like(output, memory_format=torch.contiguous_format)
        gradient.flatten(0, -2).index_put_((rows_in(output),), signal.to(output), accumulate=True)
        return _backward(gradient, output)

    def run_mlp(forward: Forward, writer: nn.Module, x: Tensor) -> Tensor:
        """On the tokens that have a signal, a few at a time."""
        rows, places = rows_in(x).unique(return_inverse=True)
        signal = x.new_zeros(len(rows), x.shape[-1]).index_put_((places,), signals[writer].to(x), accumulate=True)
        states = x.flatten(0, -2)
        output = torch.zeros_like(states)
        for some, gradient in zip(rows.split(chunk_size(x)), signal.split(chunk_size(x)), strict=True):
            with writer.register_forward_hook(lambda _, __, y, gradient=gradient: _backward(gradient[None], y)):
                output[some] = forward(states[some][None])[0].to(output)
        return output.view(x.shape)

    mlp = plain_mlp(call.block)
    with contextlib.ExitStack() as stack:
        for writer, signal in signals.items():
            if mlp is not None and writer in mlp.modules():
                stack.enter_context(replaced(mlp, "forward", partial(run_mlp, mlp.forward, writer)))
            else:
                stack.enter_context(writer.register_forward_hook(partial(differentiate, signal)))
        return call(hidden).detach()


def _backward(gradient: Tensor, output: Tensor) -> Tensor:
    if output.requires_grad:
        output.backward(gradient.to(output))
    return output.detach()
