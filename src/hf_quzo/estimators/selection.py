"""Finds a model's targets: its adapter if it has one, and otherwise its quantized layers and any task head."""

import math
import re
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.targets import CodesTarget, FloatTarget, PendingTarget, Target
from hf_quzo.modeling.structure import body_of, has_adapter, without_peft
from hf_quzo.quant.linear import QuantLinear, quantized_layers

Patterns = str | Sequence[str] | None

PENDING_FRACTION = 0.05
PENDING_ALLOWANCE = 2**25  # bytes that even a small model may use
FEW_VALUES_BOOST = 10.0  # a prompt or a vector has so few values that each can take much longer steps


def matches(name: str, patterns: Patterns) -> bool:
    """PEFT's rule: a string is a regular expression for the whole name, and a list holds the ends of names."""
    if patterns is None or patterns == "all-linear":
        return True
    if isinstance(patterns, str):
        try:
            return re.fullmatch(patterns, name) is not None or f".{name}".endswith(f".{patterns}")
        except re.error as error:
            raise QuZOError(f"target_modules={patterns!r} is not a regular expression ({error}).") from None
    return any(matches(name, pattern) for pattern in patterns)


def chosen_layers(model: nn.Module, patterns: Patterns) -> dict[str, QuantLinear]:
    in_body = set(body_of(model).modules())  # a quantized head may share its codes with the embedding
    layers = {name: layer for name, layer in quantized_layers(model).items() if layer in in_body}
    chosen = {name: layer for name, layer in layers.items() if matches(name, patterns)}
    if not chosen:
        kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise QuZOError(f"target_modules={patterns!r} matches no quantized layer. The model has: {kinds}.")
    return chosen


def affordable_rank(model: nn.Module, layers: Iterable[QuantLinear], usual: int) -> int:
    """`usual`, or less where factors of that rank would take more than a small part of the model's bytes."""
    model_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    allowance = max(PENDING_FRACTION * model_bytes, PENDING_ALLOWANCE)
    bytes_per_rank = 4 * sum(layer.in_features + layer.out_features for layer in layers)
    return max(1, min(usual, int(allowance / max(bytes_per_rank, 1))))


def layer_targets(
    model: nn.Module, layers: dict[str, QuantLinear], rank: int | None, seed: int, usual_rank: int
) -> list[Target]:
    """A target for each layer.

    Args:
        model: The whole model, whose size limits the factors'.
        layers: By name.
        rank: Of the factors in which updates accumulate. 0 rounds every step, and None does so on fine grids only.
        seed: For the factors' random directions.
        usual_rank: On coarse grids where `rank` is None, if memory allows.
    """
    coarse_rank = affordable_rank(model, layers.values(), usual_rank)
    targets: list[Target] = []
    for name, layer in layers.items():
        if rank:
            targets.append(PendingTarget(name, layer, rank, seed))
        elif rank is None and layer.grid.coarse:
            targets.append(PendingTarget(name, layer, coarse_rank, seed))
        else:
            targets.append(CodesTarget(name, layer))
    return targets


def float_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """An adapter's trainable parameters, or those of a head that is not the pretrained language-model head."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    inner: Any = without_peft(model)
    if has_adapter(model):
        return trainable
    if not hasattr(inner, "config") or inner.get_output_embeddings() is not None:
        return {}
    in_body = set(body_of(model).parameters())
    return {name: parameter for name, parameter in trainable.items() if parameter not in in_body}


def float_targets(model: nn.Module, parameters: dict[str, nn.Parameter]) -> list[Target]:
    size = weight_size(model)
    targets: list[Target] = []
    for name, parameter in parameters.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        targets.append(FloatTarget(name, owner, parameter, _unit(model, name, size)))
    return targets


def _unit(model: nn.Module, name: str, weight_rms: float) -> float:
    """Depends on no trained value, so that a resumed run finds the same."""
    if found := re.fullmatch(r"(.*)\.lora_([AB])\.([^.]+)\.weight", name):
        path, matrix, adapter = found.groups()
        layer: Any = model.get_submodule(path)
        initial = 1 / math.sqrt(3 * layer.in_features)  # the RMS that PEFT gives A
        if matrix == "A":
            return initial / weight_rms
        return 1 / (layer.scaling[adapter] * initial * layer.r[adapter] ** 0.5)
    if "prompt_encoder" in name:
        return FEW_VALUES_BOOST * _rms(without_peft(model).get_input_embeddings().weight) / weight_rms
    if ".ia3_" in name:
        return FEW_VALUES_BOOST / weight_rms
    return 1.0


def weight_size(model: nn.Module) -> float:
    """The typical RMS of a weight matrix. It is taken once, so that restoring a checkpoint does not change it."""
    if "typical_weight_size" not in vars(model):
        vars(model)["typical_weight_size"] = _typical_rms(model)
    return vars(model)["typical_weight_size"]


def _typical_rms(model: nn.Module) -> float:
    sizes = []
    for layer in quantized_layers(model).values():
        first_rows = slice(0, min(64, layer.out_features))
        sizes.append(_rms(layer.matrix.dequantize(first_rows)))
    if not sizes:
        sizes = [_rms(weight) for weight in model.parameters() if weight.ndim == 2 and weight.is_floating_point()]
    if not sizes:
        return 1.0
    to_one_digit = float(f"{median(sizes):.0e}")
    return to_one_digit or 1.0


def _rms(matrix: Tensor) -> float:
    return float(matrix[:1024].detach().float().square().mean().sqrt())
