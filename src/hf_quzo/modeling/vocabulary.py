"""A plain linear head, a few of its rows at a time: the logits of the whole vocabulary never exist."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.matmul import BLOCK, activation_levels, compute_dtype

LOGITS_IN_A_TILE = 2**19
DEVICE_FACTOR = 32  # how much larger a tile is on an accelerator
NEGLIGIBLE = 3e-4  # a token that is less likely at every position enters the gradient through its tile's mean
ROWS_IN_A_MEAN = 256


def is_divisible(projection: Any, device: torch.device) -> bool:
    """Whether its rows are on the device and can be read directly. An adapter or a perturbation would be passed by."""
    if type(projection) is QuantLinear:
        is_bare = projection.pending_left is None and projection.override is None
        return is_bare and isinstance(projection.matrix, Blocks) and projection.codes.device == device
    return type(projection) is nn.Linear and projection.weight.device == device


def weights_of(projection: Any, tokens: Tensor | slice) -> Tensor:
    return projection.weight[tokens] if type(projection) is nn.Linear else projection.matrix.rows(tokens).dequantize()


def logits_of(projection: Any, tokens: Tensor | slice, x: Tensor, *, in_float: bool = False) -> Tensor:
    """Some tokens' logits, in fp32.

    Args:
        projection: The head's linear layer, float or quantized.
        tokens: The ids whose logits are wanted.
        x: Its inputs, as (positions, width).
        in_float: If not, integer kernels may round x, and pass no gradient.
    """
    x = x.to(compute_dtype(x))
    if type(projection) is nn.Linear or in_float:
        logits = (x @ weights_of(projection, tokens).to(x.dtype).T).float()
    else:
        logits = projection.matrix.rows(tokens).multiply(x, None, projection.rounds_activations).float()
    return logits if projection.bias is None else logits + projection.bias[tokens]


def _on_integer_kernels(projection: nn.Linear, hidden: Tensor) -> Callable[[slice], Tensor] | None:
    """A tile's logits from a float head, if there is such a kernel. The states stand in as its codes, and it rounds
    the tile as if that were its input. Their mean holds most of their outliers, so it is multiplied apart, in float."""
    if hidden.shape[1] % BLOCK:
        return None
    codes = Blocks.empty(BLOCK_GRIDS["Q8_0"], (len(hidden), hidden.shape[1]), None, hidden.device)
    if codes.kernel is None:
        return None
    mean = hidden.mean(0)
    levels, steps = activation_levels(hidden - mean)
    codes.set_scales(slice(None), steps, None)
    codes.write(slice(None), levels)

    def logits(tile: slice) -> Tensor:
        weights = projection.weight[tile].float()
        shared = weights @ mean
        if projection.bias is not None:
            shared = shared + projection.bias[tile]
        return codes.multiply(weights, None, True).add_(shared[:, None]).T.contiguous()

    return logits


def _add_weighted_rows(total: Tensor, projection: Any, start: int, probs: Tensor, mass: Tensor) -> None:
    """Adds Σ p·W over the tile that begins at `start`, and reads only the rows of W that matter."""
    likely = ((probs / mass).amax(0) > NEGLIGIBLE).nonzero()[:, 0]
    likely_probs = probs.index_select(1, likely)
    if len(likely):
        total.addmm_(likely_probs, weights_of(projection, start + likely).float())
    count = probs.shape[1]
    spaced = torch.arange(start, start + count, math.ceil(count / ROWS_IN_A_MEAN), device=probs.device)
    total.addr_(probs.sum(1) - likely_probs.sum(1), weights_of(projection, spaced).float().mean(0))


@torch.no_grad()
def tiled_log_probs(
    projection: Any, hidden: Tensor, targets: Tensor, gradient: bool, statistics: bool, rounded: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    """log p(target), its gradient W[target] − Σ p·W, and a column for each of `STATISTICS`.

    Sums are kept relative to the largest logit so far, so each weight is read once however many positions there are.

    Args:
        projection: The head's linear layer, float or quantized.
        hidden: Its inputs, as (positions, width).
        targets: A token id for each position.
        gradient: Whether to compute it, with respect to `hidden`. If not, it is None.
        statistics: Whether to compute them. If not, their columns are 0.
        rounded: Whether a float head may be multiplied in 8 bits.
    """
    hidden = hidden.detach()
    targets = targets.to(hidden.device)
    size = projection.out_features
    max_logit = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    target_logit = torch.zeros_like(max_logit)
    logit_sum = torch.zeros_like(max_logit)
    # Sums over the vocabulary, with p = exp(logit − max_logit):
    mass = torch.zeros_like(max_logit)  # Σ p
    weighted_logits = torch.zeros_like(max_logit)  # Σ p·logit
    squares = torch.zeros_like(max_logit)  # Σ p²
    weighted_rows = torch.zeros_like(hidden, dtype=torch.float32) if gradient else None  # Σ p·W

    tile_logits = LOGITS_IN_A_TILE if hidden.is_cpu else LOGITS_IN_A_TILE * DEVICE_FACTOR
    width = max(256, tile_logits // max(len(hidden), 256))
    integer_logits = _on_integer_kernels(projection, hidden.float()) if rounded else None
    for start in range(0, size, width):
        tile = slice(start, min(start + width, size))
        logits = integer_logits(tile) if integer_logits else logits_of(projection, tile, hidden)
        place = targets[:, None] - start
        at_place = logits.gather(1, place.clamp(0, logits.shape[1] - 1))
        target_logit = at_place.where(place >= 0, target_logit)  # its own tile is the last to write
        previous_max = max_logit
        max_logit = max_logit.maximum(logits.amax(1, keepdim=True))
        rescale = (previous_max - max_logit).exp_()
        probs = (logits - max_logit if statistics else logits.sub_(max_logit)).exp_()
        tile_mass = probs.sum(1, keepdim=True)
        mass = mass * rescale + tile_mass
        if statistics:
            weighted_logits = weighted_logits * rescale + (probs * logits).sum(1, keepdim=True)
            squares = squares * rescale**2 + probs.square().sum(1, keepdim=True)
            logit_sum += logits.sum(1, keepdim=True)
        if weighted_rows is not None:
            weighted_rows.mul_(rescale)
            _add_weighted_rows(weighted_rows, projection, start, probs, mass)

    normaliser = max_logit + mass.log()
    log_probs = (target_logit - normaliser)[:, 0]
    gradients = None if weighted_rows is None else weights_of(projection, targets).float() - weighted_rows / mass
    if not statistics:
        return log_probs, gradients, mass.new_zeros(len(hidden), 4)
    entropy = normaliser - weighted_logits / mass
    is_top1 = target_logit == max_logit
    log_sum_sq_probs = (squares / mass**2).log()
    return log_probs, gradients, torch.cat([entropy, is_top1, logit_sum / size, log_sum_sq_probs], 1)
