"""The methods that hf_quzo is measured beside. Each takes a model and returns a function that makes one step."""

from collections.abc import Callable
from typing import Any

import peft
import torch
from optimum import quanto
from torch import Tensor

from hf_quzo import load_model
from hf_quzo.estimators.qrge import RELATIVE_PERTURBATION
from hf_quzo.estimators.selection import weight_size
from hf_quzo.modeling.structure import block_layers

Loss = Callable[[Any], Tensor]
Stepper = Callable[[Loss, float], None]  # (loss of a model, share of the peak rate)
FLOAT_TYPES = ("float32", "bfloat16")
QTYPES = {"int8": quanto.qint8, "int4": quanto.qint4, "float8": quanto.qfloat8}


def _adamw(model: Any, rate: float) -> Stepper:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)

    def step(loss: Loss, share: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * share
        loss(model).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def lora(
    name: str, weights: str, device: str, rate: float = 3e-3, depth: float = 0.5, checkpointing: bool = False
) -> tuple[Any, Stepper]:
    """Rank 8 on every projection of the top `depth` share of the blocks. `weights` may also be a float type.

    Over codes, its forward pass has our integer kernels and skips the same padding.
    """
    loading = {"weights": "none", "dtype": weights} if weights in FLOAT_TYPES else {"weights": weights}
    base = load_model(name, **loading).to(device)
    blocks = base.config.num_hidden_layers
    upper = list(range(int(blocks * (1 - depth)), blocks))
    kinds = {name.rpartition(".")[2] for name in block_layers(base)}
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=sorted(kinds), layers_to_transform=upper)
    model = peft.get_peft_model(base, config)
    if checkpointing:
        base.activation_checkpointing_enable()
        base.disable_input_require_grads()  # or the backward pass would go on through the frozen blocks
    return model.train(checkpointing), _adamw(model, rate)


def straight_through(name: str, weights: str, device: str, rate: float = 1e-4) -> tuple[Any, Stepper]:
    """quanto's quantization-aware training: float weights that are quantized in every forward pass."""
    model = load_model(name, "none").to(device).requires_grad_(False)
    quanto.quantize(model, weights=QTYPES[weights], exclude="lm_head")
    for module in model.modules():
        if isinstance(module, quanto.nn.QLinear):
            module.weight.requires_grad_(True)
    return model, _adamw(model, rate)


def float_mezo(name: str, weights: str, device: str, rate: float = 1e-6) -> tuple[Any, Stepper]:
    """MeZO on float weights: the paper's rule with nothing rounded, in the same layers and with the same ε."""
    model = load_model(name, "none", dtype=weights).to(device).requires_grad_(False)
    matrices = [layer.weight for layer in block_layers(model).values()]
    epsilon = RELATIVE_PERTURBATION * weight_size(model)

    def step(loss: Loss, share: float) -> None:
        directions = [torch.randn_like(matrix) for matrix in matrices]

        def move(size: float) -> Any:
            torch._foreach_add_(matrices, directions, alpha=size)
            return model

        slope = float(loss(move(epsilon)) - loss(move(-2 * epsilon))) / (2 * epsilon)
        move(epsilon - rate * share * slope)

    return model, step


RIVALS: dict[str, Callable[..., tuple[Any, Stepper]]] = {"lora": lora, "ste": straight_through, "float": float_mezo}
