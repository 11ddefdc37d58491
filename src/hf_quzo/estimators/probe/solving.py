"""The linear algebra of a probe step: from slopes to changes of layers' outputs, and from those to weights."""

import torch
from torch import Tensor

from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.solves import for_solving

TINY = 1e-30
LEAST_VARIANCE = 0.01  # of the mean square, so that equal inputs are damped too


def joined(pieces: list[Tensor], device: torch.device) -> Tensor:
    return torch.cat([piece.to(device) for piece in pieces]) if len(pieces) > 1 else pieces[0].to(device)


def median(values: Tensor) -> Tensor:
    """The upper one, where the count is even."""
    return values.flatten().sort().values[values.numel() // 2]


def thinned(gradients: Tensor, fewest: int, stream: Stream) -> Tensor:
    """Most small rows become 0, and the others grow to stand for them, so that each row keeps its mean.

    The hardest tokens alone would teach the model to doubt, since the easy ones are those that ask it to be surer.
    As many stay as the sizes' effective number, (Σ‖δ‖)² / Σ‖δ‖².
    """
    sizes = gradients.norm(dim=1)
    count = max(fewest, int((sizes.sum().square() / (sizes.square().sum() + TINY)).nan_to_num(len(sizes))))
    if len(gradients) <= count:
        return gradients
    priorities = sizes / (1 - stream.uniform(sizes.shape).to(sizes.device))
    threshold = priorities.sort(descending=True).values[count]
    return gradients * ((priorities > threshold) * (threshold / (sizes + TINY)).clamp(min=1))[:, None]


def taught(gradients: Tensor) -> Tensor:
    """The tokens that have a gradient."""
    return gradients.any(1).nonzero()[:, 0]


def own_slopes(gradients: Tensor, responses: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's slopes along its own copies, as a sparse (tokens, copies) matrix, and how many copies it has.

    μ = δ·(h_copy − mean of the copies) / ε, so that the mean of μ·ξ is (q−1)/q times the gradient at the perturbation.
    """
    own = (responses @ gradients[owners, :, None])[..., 0]
    centred = own - own.mean(1, keepdim=True) if own.shape[1] > 1 else own
    slopes = gradients.new_zeros(len(gradients), *own.shape)
    slopes[owners, torch.arange(len(owners), device=owners.device)] = centred
    return slopes.flatten(1), owners.bincount(minlength=len(gradients)) * responses.shape[1]


def pooled_slopes(gradients: Tensor, responses: Tensor, largest: float = ProbeConfig.largest_response) -> Tensor:
    """Each token's slopes along every copy in the batch, which measures the batch's mean Jacobian.

    μ = δ·(h_copy − mean of all copies) / ε, with each source's responses clipped to `largest` times the median.
    """
    return gradients @ clipped(responses - responses.mean((0, 1)), largest).flatten(0, 1).T


def clipped(responses: Tensor, largest: float) -> Tensor:
    """A few tokens answer far more strongly than the rest, and would make up most of any mean."""
    sizes = torch.linalg.vector_norm(responses, dim=(1, 2), keepdim=True)
    return responses * (largest * median(sizes) / (sizes + TINY)).clamp(max=1)


def flattened(slopes: Tensor, whitening: float = ProbeConfig.whitening) -> tuple[Tensor, float, float]:
    """Damp the strongest directions, which would set the step for all: (I + whitening·SSᵀ/λ_max)⁻¹S.

    Returns the damped slopes, their largest curvature, and the effective number of directions before damping.
    """
    strengths, vectors = torch.linalg.eigh(for_solving(slopes @ slopes.T).double())
    top = float(strengths[-1])
    if top <= 0:
        return slopes, 0.0, 1.0
    kept = (1 / (1 + whitening * strengths.clamp(min=0) / top)).float().to(slopes.device)
    basis = vectors.float().to(slopes.device)
    return (basis * kept) @ (basis.T @ slopes), top / (1 + whitening), float(strengths.sum()) / top


def ridge(
    inputs: Tensor, learnt: int, damping: float, centring: float, longest: float = ProbeConfig.longest_input
) -> tuple[Tensor, Tensor]:
    """V, the first `learnt` rows of (XXᵀ + λI)⁻¹X: input directions that move those tokens and preserve the rest.

    λ is `damping` times the inputs' mean square, or with `centring` 1 their variance. Also returns X as clipped.
    A clipped token's row shrinks as its input did. It would otherwise overshoot, and its inputs would grow further.
    """
    norms = inputs.norm(dim=1, keepdim=True)
    shrinking = (longest * median(norms[:learnt]) / (norms + TINY)).clamp(max=1)
    x = inputs * shrinking
    gram = x @ x.T
    square = float(gram.diagonal().mean()) + TINY
    among = gram[:learnt, :learnt]
    variance = max(0.0, float(among.trace() - among.sum() / learnt)) / (learnt - 1) if learnt > 1 else square
    gram.diagonal().add_(damping * square * (variance / square + LEAST_VARIANCE) ** centring)
    factor = torch.linalg.cholesky(for_solving(gram).double())
    return (shrinking[:learnt] * torch.cholesky_inverse(factor)[:learnt].float().to(x.device)) @ x, x


def agreement(gradients: Tensor, moves: Tensor) -> float:
    """From 0 to 1, how much of the step that the other tokens would give a token is the step that it wants.

    `moves` is a ridge's VXᵀ, which also says what it would fit with each token left out.
    """
    own = moves.diagonal()[:, None]
    from_others = (moves @ gradients - own * gradients) / (1 - own).clamp(min=1e-3)
    return min(1.0, max(0.0, float((gradients * from_others).sum()) / (float(from_others.square().sum()) + TINY)))
