"""Whitening of a layer's inputs, from a low-rank sketch of their covariance.

A few directions hold most of the inputs' variance, and every token shares them. A step along those would move all
tokens alike, so they are damped, and the change is made in the directions that tell tokens apart.
"""

import torch
from torch import Tensor, nn

from hf_quzo.quant.solves import for_solving

TINY = 1e-30
ITERATIONS = 2


def principal_components(rows: Tensor, count: int) -> Tensor:
    """About the strongest `count` eigenvectors of rowsᵀ·rows, each as long as the root of its eigenvalue.

    They are found by subspace iteration from the first rows, so those should be the components as last known.
    """
    if len(rows) > count:
        spanning = rows[:count]
        for _ in range(ITERATIONS):
            basis = torch.linalg.qr(for_solving(rows @ nn.functional.normalize(spanning, eps=TINY).T).double()).Q
            spanning = basis.T.float().to(rows.device) @ rows
        rows = spanning
    precise = for_solving(rows).double()
    return torch.linalg.eigh(precise @ precise.T).eigenvectors.T.float().to(rows.device) @ rows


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
