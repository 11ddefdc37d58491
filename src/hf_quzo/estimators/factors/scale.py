"""One learnt number that multiplies all that a run has changed, and all its later steps.

No one rate suits every task. But a fresh batch shows the loss's slope along the whole change so far, and the loss's
fall from its largest stands in for half of the curvature there. So the scale's logarithm takes a damped Newton step.
"""

import math

from hf_quzo.estimators.factors.gradients import Gradients, total_gradient
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.targets import FactorTarget

# A gradient from fewer terms than this is noisier, so the rate and the first scale are lower in proportion.
MANY_TERMS = 256
SLOWEST_PACE = 0.5
RATE = 0.3  # the part of a Newton step that is taken, at a learning rate of 1
LONGEST_NEWTON_STEP = 0.4
LEAST_FALL = 0.1  # of the largest loss
SMALLEST_SCALE = 0.05  # so that noisy slopes cannot bring a run to a halt


def start_scale(state: FactorState, layers: list[FactorTarget], measurements: list[Gradients]) -> None:
    terms = sum(found.terms for found in measurements)
    state.pace = min(1.0, max(SLOWEST_PACE, terms / MANY_TERMS))
    state.scale = state.pace
    state.learns_scale = not any(target.factors()[0].any() for target in layers)  # an earlier run's work stays its size


def limit_scale(state: FactorState, measurements: list[Gradients], train_rows: int | None) -> None:
    """Rows that are known by heart always ask for more, so the scale never rises past where they first repeat."""
    was_fresh = state.rows_seen <= (train_rows or math.inf)
    state.rows_seen += sum(found.rows for found in measurements)
    if was_fresh and state.rows_seen > (train_rows or math.inf):
        state.largest_scale = state.scale


def update_scale(state: FactorState, layers: list[FactorTarget], measurements: list[Gradients], rate: float) -> float:
    """Returns the new scale over the old."""
    loss = abs(sum(float(found.loss) for found in measurements))
    state.largest_loss = max(state.largest_loss, loss)
    if not state.learns_scale or not state.largest_loss:
        return 1.0
    slope = 0.0
    for target in layers:
        gradient = total_gradient([found.left for found in measurements], target)
        if gradient is not None:
            slope += float((gradient * target.factors()[0]).sum())
    curvature = 2 * max(state.largest_loss - loss, LEAST_FALL * state.largest_loss)
    newton_step = max(-LONGEST_NEWTON_STEP, min(slope / curvature, LONGEST_NEWTON_STEP))
    previous = state.scale
    state.scale = min(state.largest_scale, max(SMALLEST_SCALE, previous * math.exp(-RATE * rate * newton_step)))
    return state.scale / previous
