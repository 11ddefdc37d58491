"""The exact gradient, for the same update as `probe`'s. It is not forward-only, and `auto` never chooses it."""

from hf_quzo.estimators.base import Step, register
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.factors.estimator import FactorEstimator
from hf_quzo.estimators.factors.gradients import Gradients
from hf_quzo.estimators.factors.passes import Trace
from hf_quzo.modeling.mlps import recomputing_mlp


@register
class Backprop(FactorEstimator):
    """Backpropagation through the tuned blocks. Only their inputs are kept, and one block's graph exists at a time.

    Args:
        config: The settings. Unset, `ProbeConfig`'s defaults, with three quarters of the blocks tuned.

    Example:
        ```python
        QuZOConfig("out", estimator="backprop")
        ```
    """

    def usual_config(self, is_causal: bool) -> ProbeConfig:
        return ProbeConfig(depth=0.75)  # the exact gradient does not fade on its way down

    def propagate(self, trace: Trace, found: Gradients, step: Step) -> None:
        gradient = trace.at_output
        dtype = trace.inputs[0].dtype
        for call in reversed(trace.calls):
            hidden = trace.inputs.pop().to(dtype)
            hidden.requires_grad_(bool(trace.inputs))  # nothing below the lowest block is tuned
            with recomputing_mlp(call.block):
                output = call(hidden)
            if output.requires_grad:
                output.backward(gradient.to(output))
            gradient = hidden.grad  # type: ignore[assignment]
