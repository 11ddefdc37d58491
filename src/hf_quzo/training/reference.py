"""The model as a run found it, with no second copy: its pending factors are set aside, and its adapter put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import Estimator
from hf_quzo.estimators.selection import float_parameters
from hf_quzo.estimators.targets import CodesTarget
from hf_quzo.quant.linear import quantized_layers


class Reference:
    """Make it before a checkpoint replaces the untuned adapter.

    Args:
        model: The model that is about to be tuned.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._start = [(parameter, parameter.data.clone()) for parameter in float_parameters(model).values()]

    @staticmethod
    def protect_from(estimator: Estimator) -> None:
        """The codes are the reference, so they must stay as they are until the last step is over."""
        if any(isinstance(target, CodesTarget) for target in estimator.targets):
            raise QuZOError(
                f"beta needs the untuned codes, and {estimator.name} would change them at every step. Set "
                "pending_rank above 0, or leave the estimator and pending_rank unset."
            )
        estimator.merge_fraction = 0.0

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in quantized_layers(self._model).values():
                if layer.pending_left is not None:
                    stack.enter_context(_assigned(layer, "pending_left", None))
                    stack.enter_context(_assigned(layer, "pending_right", None))
            for parameter, start in self._start:
                stack.enter_context(_assigned(parameter, "data", start.to(parameter.device)))
            yield


@contextlib.contextmanager
def _assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)
