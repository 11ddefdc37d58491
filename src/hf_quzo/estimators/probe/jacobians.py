"""Mean Jacobians of runs of blocks: fitted to the copies' responses, and used to carry the gradient downwards.

One step's copies are fewer than the unknowns. A block's mean effect changes slowly, though, so it is remembered.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from hf_quzo.estimators.factors.whitening import TINY

LARGEST_RESPONSE = 1.5  # times the median. A few tokens answer far more strongly, and would make up most of a mean.
PRIOR = 1.0  # the copies for each unknown that the starting value, the identity, is worth
MEMORY = 10.0  # the most copies for each unknown that are averaged
KNOWN_AFTER = 4.0  # copies for each unknown, after which few steps need any


@dataclass
class Responses:
    """Of one shard's copies, to one run of blocks. Both are (copies, width)."""

    signs: Tensor  # ξ, at the run's input
    deviations: Tensor  # the response at its output, less ξ


def block_runs(lowest: int, end: int, width: int, most_bytes: int) -> list[range]:
    """The blocks from `lowest` up to `end`, in as many runs of like length as there is memory for Jacobians."""
    count = min(end - lowest, max(1, most_bytes // (4 * width**2)))
    edges = [lowest + math.ceil(index * (end - lowest) / count) for index in range(count)]
    return [range(start, stop) for start, stop in zip(edges, [*edges[1:], end], strict=False)]


def responses_of(signs: Tensor, responses: Tensor) -> Responses:
    deviations = (responses - signs.to(responses.device)).flatten(0, 1)
    lengths = deviations.norm(dim=1, keepdim=True)
    deviations *= (LARGEST_RESPONSE * lengths.median() / (lengths + TINY)).clamp(max=1)
    return Responses(signs.flatten(0, 1), deviations.bfloat16())


def fit(jacobian: Tensor, responses: Responses, copies_seen: int) -> None:
    """Fit deviation = ξ·K by a running mean, in place: K += ξᵀ(deviation − ξ·K) / copies.

    The signs are white, so there is nothing to invert, and what K already explains adds no noise.
    """
    width = len(jacobian)
    signs = responses.signs.to(jacobian)
    errors = responses.deviations.to(jacobian) - signs @ jacobian
    weight = min(copies_seen, MEMORY * width) + len(signs) + PRIOR * width
    jacobian.addmm_(signs.T, errors, alpha=1 / weight)


def carried_down(gradient: Tensor, jacobian: Tensor | None, blocks: int) -> list[Tensor]:
    """From the gradient at a run's output, g + g·Kᵀ at its input, and at its other blocks' inputs what lies between."""
    if jacobian is None:
        return [gradient] * blocks
    added = gradient.float() @ jacobian.to(gradient.device).T
    return [(gradient + added * (remaining / blocks)).bfloat16() for remaining in range(blocks, 0, -1)]
