"""The methods that hf_quzo is measured beside. Each takes a model and returns a function that makes one step."""

from collections.abc import Callable
from typing import Any

import peft
import torch
from optimum import quanto
from torch import Tensor

from hf_quzo import load_model
from hf_quzo.estimators.selection import weight_size

Loss = Callable[[Any], Tensor]
Stepper = Callable[[Loss, float], None]  # (loss of a model, share of the peak rate)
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


def lora(name: str, weights: str, device: str, checkpointing: bool = False, **loading: Any) -> tuple[Any, Stepper]:
    """Rank 8 on every projection. Its forward pass has the same integer kernels and skips the same padding."""
    base = load_model(name, weights, **loading).to(device)
    task = "SEQ_CLS" if "auto_class" in loading else None
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type=task))
    if checkpointing:
        base.activation_checkpointing_enable()
    return model.train(checkpointing), _adamw(model, 1e-3)


def straight_through(name: str, weights: str, device: str, rate: float = 1e-4) -> tuple[Any, Stepper]:
    """quanto's quantization-aware training: float weights that are quantized in every forward pass."""
    model = load_model(name, "none").to(device).requires_grad_(False)
    quanto.quantize(model, weights=QTYPES[weights], exclude="lm_head")
    for module in model.modules():
        if isinstance(module, quanto.nn.QLinear):
            module.weight.requires_grad_(True)
    return model, _adamw(model, rate)


def mezo(name: str, weights: str, device: str) -> tuple[Any, Stepper]:
    """Float weights, perturbed in place from a seed. It gets qrge2's step size and its running normalisation."""
    model = load_model(name, "none").to(device).requires_grad_(False)
    size, squares = 0.01 * weight_size(model), list[float]()

    def move(seed: int, distance: float) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        for parameter in model.parameters():
            parameter.add_(torch.empty_like(parameter).normal_(generator=generator), alpha=distance)

    def step(loss: Loss, share: float) -> None:
        seed = int(torch.randint(2**31, ()))
        move(seed, 1e-3)
        plus = float(loss(model))
        move(seed, -2e-3)
        slope = (plus - float(loss(model))) / 2e-3
        squares.append(0.9 * squares[-1] + 0.1 * slope**2 if squares else slope**2)
        move(seed, 1e-3 - share * size * slope / max(squares[-1], slope**2 / 4, 1e-20) ** 0.5)

    return model, step


RIVALS: dict[str, Callable[..., tuple[Any, Stepper]]] = {"lora": lora, "ste": straight_through, "float mezo": mezo}
