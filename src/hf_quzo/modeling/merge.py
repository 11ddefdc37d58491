"""`merge_adapter`: folds a PEFT adapter into the codes."""

from typing import Any

import torch
from torch import nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.layers import float_layer
from hf_quzo.modeling.structure import is_peft, replace_module, untie_if_apart, without_peft
from hf_quzo.quant.layouts.base import requantize
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.randomness import Stream


def merged_float_layer(wrapper: Any) -> nn.Linear:
    """The float layer equal to one adapter layer over codes. PEFT does the arithmetic, for every variant it has."""
    quantized, transposed = wrapper.base_layer, getattr(wrapper, "fan_in_fan_out", False)
    merged = float_layer(quantized, torch.float32)
    wrapper.base_layer, wrapper.fan_in_fan_out = merged, False
    try:
        wrapper.merge(safe_merge=True)
    finally:
        wrapper.base_layer, wrapper.fan_in_fan_out, wrapper.merged_adapters = quantized, transposed, []
    return merged


def check_mergeable(model: Any) -> None:
    if model.active_peft_config.is_prompt_learning:
        raise QuZOError("Prompts and prefixes are inputs, not weights, and cannot be merged. Keep the adapter.")


@torch.no_grad()
def merge_adapter(model: Any) -> Any:
    """Round the adapter into the codes, one layer at a time, and return the plain quantized model.

    Rounding is stochastic, because most of an adapter is smaller than half a step of the grid. Groups whose merged
    weights leave their range get a wider one.

    Args:
        model: A PEFT model with LoRA over integer weights. It is changed in place.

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
    for name, wrapper in list(inner.named_modules()):
        if isinstance(wrapper, AuxiliaryTrainingWrapper):  # a trained copy or new tokens, which `unload` would drop
            replace_module(inner, name, wrapper.unload_and_optionally_merge_module(True, True, None))
    for name, wrapper in model.named_modules():
        if isinstance(layer := getattr(wrapper, "base_layer", None), QuantLinear):
            merged = merged_float_layer(wrapper)
            requantize(layer.matrix, merged.weight, Stream("merge", name, device=layer.codes.device))
            layer.pending_left = layer.pending_right = None
            layer.tuned = True
            if layer.bias is not None:
                layer.bias.copy_(merged.bias)
        elif layer is not None:
            wrapper.merge(safe_merge=True)
    plain = model.unload()
    vars(plain).pop("peft_config", None)
    untie_if_apart(plain)
    return plain
