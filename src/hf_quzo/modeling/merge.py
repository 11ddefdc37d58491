"""`merge_adapter`: folds a PEFT adapter into the codes."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.calibration import own_sample, visit_inputs
from hf_quzo.modeling.layers import float_layer
from hf_quzo.modeling.structure import is_peft, replace_module, untie_if_apart, without_peft
from hf_quzo.quant.fitting import requantize
from hf_quzo.quant.layouts.frozen import FrozenBlocks
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.randomness import Stream


def merged_float_layer(wrapper: Any) -> nn.Linear:
    """The float layer equal to one adapter layer over codes. PEFT does the arithmetic, for every variant it has."""
    quantized = wrapper.base_layer
    transposed = getattr(wrapper, "fan_in_fan_out", False)
    merged = float_layer(quantized, torch.float32)
    wrapper.base_layer = merged
    wrapper.fan_in_fan_out = False
    try:
        wrapper.merge(safe_merge=True)
    finally:
        wrapper.base_layer = quantized
        wrapper.fan_in_fan_out = transposed
        wrapper.merged_adapters = []
    return merged


def check_mergeable(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning:
        raise QuZOError("Prompts and prefixes are inputs, not weights, and cannot be merged. Keep the adapter.")


@torch.no_grad()
def merge_adapter(model: Any, calibration: Iterable[Sequence[int]] | None = None) -> Any:
    """Round the adapter into the codes, one layer at a time, and return the plain quantized model.

    Groups whose merged weights leave their range get a wider one. On a grid of fewer than 8 bits, each column makes up
    for the errors of those before it, on the layer's own inputs.

    Args:
        model: A PEFT model with LoRA over integer weights. It is changed in place.
        calibration: Rows of token ids that give those inputs, such as the training rows. Unset, the model writes some.

    Example:
        ```python
        merge_adapter(load_model("out/adapter")).save_pretrained("out/merged")
        ```
    """
    if not is_peft(model):
        raise QuZOError(f"merge_adapter takes a PeftModel, and this {type(model).__name__} has no adapter.")
    from peft.utils.other import AuxiliaryTrainingWrapper

    check_mergeable(model)
    inner = without_peft(model)
    for wrapper in inner.modules():
        if (layer := getattr(wrapper, "base_layer", None)) is not None and _is_frozen(layer):
            raise QuZOError(
                f"The adapter changes layers of the type {layer.grid.name}, into which nothing can be rounded. Export "
                "it with --format gguf-lora."
            )
    for name, wrapper in list(inner.named_modules()):
        if isinstance(wrapper, AuxiliaryTrainingWrapper):  # a trained copy or new tokens, which `unload` would drop
            replace_module(inner, name, wrapper.unload_and_optionally_merge_module(True, True, None))
    waiting = {}
    for name, wrapper in model.named_modules():
        if isinstance(getattr(wrapper, "base_layer", None), QuantLinear):
            waiting[wrapper] = name
        elif hasattr(wrapper, "base_layer"):
            wrapper.merge(safe_merge=True)

    def merge(wrapper: Any, inputs: Tensor | None) -> None:
        if wrapper in waiting:  # a layer that blocks share runs more than once
            _merge_layer(wrapper, waiting.pop(wrapper), inputs)

    coarse = {wrapper: partial(merge, wrapper) for wrapper in waiting if wrapper.base_layer.grid.coarse}
    if coarse and getattr(inner, "main_input_name", None) == "input_ids":
        was_training = inner.training
        inner.eval()
        visit_inputs(inner, own_sample(inner) if calibration is None else calibration, coarse)
        inner.train(was_training)
    for wrapper in list(waiting):
        merge(wrapper, None)
    plain = model.unload()
    vars(plain).pop("peft_config", None)
    untie_if_apart(plain)
    return plain


def _is_frozen(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "matrix", None), FrozenBlocks)


def _merge_layer(wrapper: Any, name: str, inputs: Tensor | None) -> None:
    layer = wrapper.base_layer
    merged = merged_float_layer(wrapper)
    requantize(layer.matrix, merged.weight, inputs, Stream("merge", name, device=layer.codes.device))
    layer.pending_left = layer.pending_right = None
    layer.tuned = True
    if layer.bias is not None:
        layer.bias.copy_(merged.bias)
    wrapper.enable_adapters(False)  # later layers get their inputs from the merged one
