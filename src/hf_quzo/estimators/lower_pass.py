"""Runs the blocks below the tuned ones once, for all the passes over one batch."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.base import Loss
from hf_quzo.modeling.structure import replaced


class LowerPass:
    """Keeps the output of the last of `blocks` from the first loss that it runs, and skips them all in later ones."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks, self._calls, self._output = blocks, 0, None

    def run(self, loss: Loss) -> Tensor:
        if self._calls > 1:  # a loss that runs the model again, as generation does, has no one pass to share
            return loss()
        with contextlib.ExitStack() as stack:
            for block in self._blocks if self._calls else self._blocks[-1:]:
                forward = self._recall if self._calls else partial(self._keep, block.forward)
                stack.enter_context(replaced(block, "forward", forward))
            return loss()

    def _keep(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._calls, self._output = self._calls + 1, forward(*args, **kwargs)
        return self._output

    def _recall(self, *_: Any, **__: Any) -> Any:
        return self._output


@torch.no_grad()
def can_share(blocks: Sequence[nn.Module], loss: Loss) -> bool:
    """Whether the loss stays the same. It does not if it or an upper block reads more of `blocks` than their output."""
    lower = LowerPass(blocks)
    whole = lower.run(loss)
    try:
        return torch.equal(lower.run(loss), whole)
    except Exception:  # whatever reads a skipped block's cache fails in a way of its own
        return False
