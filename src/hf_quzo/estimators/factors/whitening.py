"""Whitening of a layer's inputs, from a low-rank sketch of their covariance.

A few directions hold most of the inputs' variance, and every token shares them. A step along those would move all
tokens alike, so they are damped, and the change is made in the directions that tell tokens apart.
"""

import torch
from torch import Tensor, nn

from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

LONGEST_INPUT = 2.0  # times the median length. A few tokens, such as each row's first, are far longer than the rest.
OUTLIERS = 2  # the longest inputs, which lead each sample unclipped, so that a change spares them
TINY = 1e-30


def sample_inputs(x: Tensor, gradient_lengths: Tensor, count: int, stream: Stream) -> Tensor:
    """The outliers, and then rows S whose SᵀS is a covariance: half of the hardest tokens, and half of all."""
    hardest = gradient_lengths.topk(min(count // 2 + 1, int(gradient_lengths.count_nonzero()))).indices
    others = stream.permutation(len(x))[: count // 2 + 1].to(x.device)
    longest = torch.linalg.vector_norm(x, dim=1).nan_to_num(0, 0, 0).topk(min(OUTLIERS, len(x))).indices
    outliers = x[longest].float().nan_to_num(0, 0, 0) / (2 * len(others)) ** 0.5
    return torch.cat([outliers, _weighted(x[hardest]), _weighted(x[others])]).bfloat16()


def _weighted(x: Tensor) -> Tensor:
    x = x.float().nan_to_num(0, 0, 0)  # padding may hold anything
    lengths = x.norm(dim=1, keepdim=True)
    clipping = (LONGEST_INPUT * lengths.median() / (lengths + TINY)).clamp(max=1)
    return x * clipping / (2 * len(x)) ** 0.5


def principal_components(rows: Tensor, count: int) -> Tensor:
    """The strongest `count` eigenvectors of rowsᵀ·rows, each as long as the root of its eigenvalue."""
    vectors = torch.linalg.eigh(for_solving(rows @ rows.T).double()).eigenvectors
    return vectors[:, -count:].T.float().to(rows.device) @ rows


class Whitener:
    """P ∝ (I + C/λ)^−½, scaled so that inputs come out with a mean square of 1.

    Args:
        components: The principal components of the covariance C.
        trace: The trace of C without the outliers.
        damping: λ over C's mean eigenvalue.
    """

    def __init__(self, components: Tensor, trace: float, damping: float) -> None:
        width = components.shape[1]
        self.width = width
        variances = components.square().sum(1)
        kept = (1 + variances / (damping * trace / width + TINY)).rsqrt()
        outside = (trace - variances[variances < trace].sum()).clamp(min=0)
        self._directions = nn.functional.normalize(components, eps=TINY)
        self._removed = 1 - kept
        self._scale = (width / (variances @ kept.square() + outside + TINY)).sqrt()

    def __call__(self, rows: Tensor) -> Tensor:
        along = rows @ self._directions.T * self._removed
        return (rows - along @ self._directions) * self._scale
