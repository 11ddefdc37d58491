"""The methods that hf_quzo is measured beside. Each takes a model's name, and returns the model and its step."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from tempfile import gettempdir
from typing import Any

import peft
import torch
from optimum import quanto
from torch import Tensor, nn

from benchmarks.runner import clock, device
from hf_quzo import load_model
from hf_quzo.estimators.qrge.paper import RELATIVE_PERTURBATION
from hf_quzo.estimators.selection import weight_size
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.lower_states import LowerStates

FLOAT_TYPES = ("float32", "bfloat16")
BATCH = 16
WARM_UP_STEPS = 3

Step = Callable[[Callable[[], Tensor], float], None]  # takes the loss, and the share of the peak rate


def _adamw(model: Any, rate: float) -> Step:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, weight_decay=0, fused=True)

    def step(loss: Callable[[], Tensor], share: float) -> None:
        optimizer.param_groups[0]["lr"] = rate * share
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _projections(model: Any) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.base_model.named_modules() if isinstance(layer, nn.Linear)}


def quickest_float_type() -> str:
    return "bfloat16" if device() == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def lora(
    name: str, weights: str, rate: float = 3e-3, depth: float = 0.5, checkpointing: bool = False
) -> tuple[Any, Step]:
    """Rank 8 on every projection of the top `depth` share of the blocks. `weights` may also be a float type.

    Over codes, its forward pass has our integer kernels and skips the same padding.
    """
    base = load_model(name, "none", dtype=weights) if weights in FLOAT_TYPES else load_model(name, weights)
    blocks = base.config.num_hidden_layers
    upper = list(range(int(blocks * (1 - depth)), blocks))
    kinds = {layer.rpartition(".")[2] for layer in _projections(base)}
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=sorted(kinds), layers_to_transform=upper)
    model = peft.get_peft_model(base.to(device()), config)
    if checkpointing:
        base.activation_checkpointing_enable()
        base.disable_input_require_grads()  # or the backward pass would go on through the frozen blocks
    return model.train(checkpointing), _adamw(model, rate)


def lower_states_for(model: Any, batches: Iterable[dict[str, Any]]) -> LowerStates:
    """A rival keeps its frozen blocks' output across epochs, as we do."""
    is_frozen = (not any(part.requires_grad for part in block.parameters()) for block in find_blocks(model) or ())
    has_adapter = isinstance(model, peft.PeftModel)  # the other rivals change every block
    lower_states = LowerStates(model, len(list(takewhile(bool, is_frozen))) if has_adapter else 0, gettempdir())
    lower_states.expect_all(batches)
    return lower_states


def straight_through(name: str, weights: str, rate: float = 1e-4) -> tuple[Any, Step]:
    """quanto's quantization-aware training: float weights that are quantized in every forward pass."""
    model = load_model(name, "none").to(device()).requires_grad_(False)
    quanto.quantize(model, weights=f"q{weights}", exclude="lm_head")
    for module in model.modules():
        if isinstance(module, quanto.nn.QLinear):
            module.weight.requires_grad_(True)
    return model, _adamw(model, rate)


def float_mezo(name: str, weights: str, rate: float = 1e-6) -> tuple[Any, Step]:
    """MeZO on float weights: the paper's rule with nothing rounded, in the same layers and with the same ε."""
    model = load_model(name, "none", dtype=weights).to(device()).requires_grad_(False)
    matrices = [layer.weight for layer in _projections(model).values()]
    epsilon = RELATIVE_PERTURBATION * weight_size(model)

    def step(loss: Callable[[], Tensor], share: float) -> None:
        directions = [torch.randn_like(matrix) for matrix in matrices]
        torch._foreach_add_(matrices, directions, alpha=epsilon)
        above = float(loss())
        torch._foreach_add_(matrices, directions, alpha=-2 * epsilon)
        slope = (above - float(loss())) / (2 * epsilon)
        torch._foreach_add_(matrices, directions, alpha=epsilon - rate * share * slope)

    return model, step


RIVALS: dict[str, Callable[..., tuple[Any, Step]]] = {
    "lora": lora,
    "straight-through": straight_through,
    "float MeZO": float_mezo,
}


def schedule(rows: list[Any], steps: int, seconds: float | None = None) -> Iterator[tuple[list[Any], float]]:
    """Each step's rows, and its share of the peak rate: Adam's warm-up, constant, then falling over the second half.

    The run lasts `seconds` if they are given, and otherwise `steps`.
    """
    start = clock()
    queue: list[Any] = []
    done = 0
    while True:
        progress = (clock() - start) / seconds if seconds else done / steps
        if progress >= 1:
            return
        if len(queue) < BATCH:
            queue = random.sample(rows, len(rows))
        done += 1
        yield queue[:BATCH], min(done / WARM_UP_STEPS, 1, 2 * (1 - progress))
        queue = queue[BATCH:]
