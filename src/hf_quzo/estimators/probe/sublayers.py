"""Runs a block so that each of its sublayers is differentiated alone."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Unsupported
from hf_quzo.estimators.factors.passes import BlockCall
from hf_quzo.modeling.packing import packing_of


def run_sublayers(call: BlockCall, signals: dict[nn.Module, Tensor], tokens: Tensor, hidden: Tensor) -> Tensor:
    """Returns the block's output. A sublayer's graph ends at its last layer, so no gradient passes to another.

    Args:
        call: The block.
        signals: For the last layer of each sublayer, what stands for the gradient at its output: (tokens, width).
        tokens: Where those belong in the flattened batch.
        hidden: The block's input.
    """

    def differentiate(signal: Tensor, _layer: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        packing = packing_of(call.block)
        computed = hidden.shape[:2].numel() if packing is None else len(packing.kept)
        if output.shape[:-1].numel() != computed:
            raise Unsupported("some tuned layers do not see every token")
        rows = tokens if packing is None else packing.place.flatten()[tokens]
        gradient = torch.zeros_like(output, memory_format=torch.contiguous_format)
        gradient.flatten(0, -2).index_put_((rows.to(output.device),), signal.to(output), accumulate=True)
        output.backward(gradient)
        return output.detach()

    with contextlib.ExitStack() as stack:
        for layer, signal in signals.items():
            stack.enter_context(layer.register_forward_hook(partial(differentiate, signal)))
        return call(hidden).detach()
