"""A plain linear head, a few of its rows at a time: the logits of the whole vocabulary never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.matmul import BLOCK, activation_levels, compute_dtype

LOGITS_IN_A_TILE, DEVICE_FACTOR = 2**19, 32
NEGLIGIBLE = 3e-4  # a token that is less likely at every position enters the gradient through its tile's mean


def is_divisible(projection: Any, device: torch.device) -> bool:
    """Whether its rows are on the device and can be read directly. An adapter or a perturbation would be passed by."""
    if type(projection) is QuantLinear:
        is_bare = projection.pending_left is None and projection.override is None
        return is_bare and isinstance(projection.matrix, Blocks) and projection.codes.device == device
    return type(projection) is nn.Linear and projection.weight.device == device


def weights_of(projection: Any, tokens: Tensor | slice) -> Tensor:
    return projection.weight[tokens] if type(projection) is nn.Linear else projection.matrix.rows(tokens).dequantize()


def logits_of(projection: Any, tokens: Tensor | slice, x: Tensor, *, in_float: bool = False) -> Tensor:
    """In fp32, for a matrix x. Unless `in_float`, integer kernels may round x, and pass no gradient."""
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
    codes, mean = Blocks.empty(BLOCK_GRIDS["Q8_0"], (len(hidden), hidden.shape[1]), None, hidden.device), hidden.mean(0)
    if codes.kernel is None:
        return None
    levels, steps = activation_levels(hidden - mean)
    codes.set_scales(slice(None), steps, None)
    codes.write(slice(None), levels)

    def logits(tile: slice) -> Tensor:
        weights = projection.weight[tile].float()
        shared = weights @ mean if projection.bias is None else weights @ mean + projection.bias[tile]
        return codes.multiply(weights, None, True).add_(shared[:, None]).T.contiguous()

    return logits


@torch.no_grad()
def tiled_log_probs(
    projection: Any, hidden: Tensor, targets: Tensor, slopes: bool, statistics: bool, rounded: bool = False
) -> tuple[Tensor, Tensor | None, Tensor]:
    """log p(target), its gradient W[target] − Σ p·W if `slopes`, and a column for each of `STATISTICS`.

    Sums are kept relative to the largest logit so far, so each weight is read once however many positions there are.
    `rounded` is for a float head, which may then be multiplied in 8 bits.
    """
    hidden, targets, size = hidden.detach(), targets.to(hidden.device), projection.out_features
    top = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
    mass, weighted, squares, total, wanted = (torch.zeros_like(top) for _ in range(5))
    expected = torch.zeros_like(hidden, dtype=torch.float32) if slopes else None
    width = max(256, LOGITS_IN_A_TILE * (1 if hidden.is_cpu else DEVICE_FACTOR) // max(len(hidden), 256))
    quick = _on_integer_kernels(projection, hidden.float()) if rounded else None
    for tile in (slice(start, min(start + width, size)) for start in range(0, size, width)):
        logits, place = quick(tile) if quick else logits_of(projection, tile, hidden), targets[:, None] - tile.start
        wanted = logits.gather(1, place.clamp(0, logits.shape[1] - 1)).where(place >= 0, wanted)  # its own tile is last
        previous, top = top, top.maximum(logits.amax(1, keepdim=True))
        chances, fading = (logits - top).exp_(), (previous - top).exp_()
        added = chances.sum(1, keepdim=True)
        mass = mass * fading + added
        if statistics:
            weighted = weighted * fading + (chances * logits).sum(1, keepdim=True)
            squares = squares * fading**2 + chances.square().sum(1, keepdim=True)
            total += logits.sum(1, keepdim=True)
        if expected is not None:
            likely = ((chances / mass).amax(0) > NEGLIGIBLE).nonzero()[:, 0]
            weights, chances = weights_of(projection, tile).float(), chances.index_select(1, likely)
            expected.mul_(fading).addmm_(chances, weights[likely]).addr_(added[:, 0] - chances.sum(1), weights.mean(0))
    normaliser = top + mass.log()
    columns = [normaliser - weighted / mass, wanted == top, total / size, (squares / mass**2).log()]
    gradient = None if expected is None else weights_of(projection, targets).float() - expected / mass
    return (wanted - normaliser)[:, 0], gradient, torch.cat(columns, 1) if statistics else top.new_zeros(len(top), 4)
