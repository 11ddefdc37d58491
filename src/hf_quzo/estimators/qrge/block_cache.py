"""Runs the blocks below the tuned ones once, for all the passes over one batch."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Loss
from hf_quzo.modeling.structure import replaced


class FrozenBlockCache:
    """Keeps the output of the frozen blocks from the first loss that it runs, and skips them in later ones.

    Args:
        blocks: The model's lowest blocks, in order. With none, every loss runs whole.
    """

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks = blocks
        self._calls = 0
        self._output = None

    def run(self, loss: Loss) -> Tensor:
        if not self._blocks:
            return loss()
        if self._calls > 1:  # a loss that runs the model again, as generation does, has no one pass to share
            return loss()
        with contextlib.ExitStack() as stack:
            if self._calls:
                for block in self._blocks:
                    stack.enter_context(replaced(block, "forward", self._recall))
            else:
                last = self._blocks[-1]
                stack.enter_context(replaced(last, "forward", partial(self._keep, last.forward)))
            return loss()

    def _keep(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._output = forward(*args, **kwargs)
        self._calls += 1
        return self._output

    def _recall(self, *_: Any, **__: Any) -> Any:
        return self._output


@torch.no_grad()
def can_cache(blocks: Sequence[nn.Module], loss: Loss) -> bool:
    """Whether the loss stays the same. It does not if it or an upper block reads more of `blocks` than their output."""
    cache = FrozenBlockCache(blocks)
    whole = cache.run(loss)
    try:
        return torch.equal(cache.run(loss), whole)
    except Exception:  # whatever reads a skipped block's keys and values fails in a way of its own
        return False
