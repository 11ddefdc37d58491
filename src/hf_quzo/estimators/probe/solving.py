"""The linear algebra of a probe step: from slopes to changes of layers' outputs, and from those to weights."""

import torch
from torch import Tensor

FLATTENING = 3.0
LONGEST_INPUT = 2.0  # times the median
TINY = 1e-30


def own_slopes(gradients: Tensor, responses: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's slopes along its own copies, as a sparse (tokens, copies) matrix, and how many copies it has.

    μ = δ·(h_copy − mean of the copies) / ε, so that the mean of μ·ξ is (q−1)/q times the gradient at the perturbation.
    """
    own = (responses @ gradients[owners, :, None])[..., 0]
    centred = own - own.mean(1, keepdim=True) if own.shape[1] > 1 else own
    slopes = gradients.new_zeros(len(gradients), *own.shape)
    slopes[owners, torch.arange(len(owners), device=owners.device)] = centred
    return slopes.flatten(1), owners.bincount(minlength=len(gradients)) * responses.shape[1]


def pooled_slopes(gradients: Tensor, responses: Tensor) -> Tensor:
    """Each token's slopes along every copy in the batch, which measures the batch's mean Jacobian."""
    centred = responses - responses.mean((0, 1))
    sizes = torch.linalg.vector_norm(centred, dim=(1, 2), keepdim=True)
    centred *= (1.5 * sizes.flatten().sort().values[len(sizes) // 2] / (sizes + TINY)).clamp(max=1)
    return gradients @ centred.flatten(0, 1).T


def flattened(slopes: Tensor) -> tuple[Tensor, float, float]:
    """Damp the strongest directions, which would otherwise set the step for all.

    Returns the damped slopes, their largest curvature, and the effective number of directions before damping.
    """
    strengths, vectors = torch.linalg.eigh((slopes @ slopes.T).double())
    top = float(strengths[-1])
    if top <= 0:
        return slopes, 0.0, 1.0
    kept = (1 / (1 + FLATTENING * strengths.clamp(min=0) / top)).float()
    basis = vectors.float()
    return (basis * kept) @ (basis.T @ slopes), top / (1 + FLATTENING), float(strengths.sum()) / top


def ridge(inputs: Tensor, learnt: int, damping: float, centring: float) -> tuple[Tensor, Tensor]:
    """V, the first `learnt` rows of (XXᵀ + λI)⁻¹X: input directions that move those tokens and spare the rest.

    λ is `damping` times the inputs' mean square, or with `centring` 1 their variance. Also returns X as clipped.
    """
    norms = inputs.norm(dim=1, keepdim=True)
    x = inputs * (LONGEST_INPUT * norms[:learnt, 0].sort().values[learnt // 2] / (norms + TINY)).clamp(max=1)
    gram = x @ x.T
    square = float(gram.diagonal().mean()) + TINY
    variance = float(x[:learnt].var(0).sum()) if learnt > 1 else square
    gram.diagonal().add_(damping * square * (variance / square + 0.01) ** centring)
    wanted = torch.eye(len(x), learnt, device=x.device, dtype=torch.float64)
    return torch.cholesky_solve(wanted, torch.linalg.cholesky(gram.double())).T.float() @ x, x
