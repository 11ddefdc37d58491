"""Where things are in a transformers model, with or without a PEFT wrapper."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_quzo.quant.linear import QuantLinear

_WRAPPED = re.compile(r"\.(base_layer|original_module)\b")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")


def is_peft(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def has_adapter(model: nn.Module) -> bool:
    return is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def has_prompt(model: Any) -> bool:
    """Whether the adapter is virtual tokens or a prefix, rather than weights."""
    return is_peft(model) and model.active_peft_config.is_prompt_learning


def without_peft(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def body_of(model: nn.Module) -> nn.Module:
    """The part below the task's head. It is the whole model for T5 and for plain torch modules."""
    model = without_peft(model)
    return getattr(model, "base_model", model)


def top_stack_of(model: nn.Module) -> nn.Module:
    """The part whose output the head reads: the decoder where there is one, and otherwise the body."""
    decoder = getattr(body_of(model), "decoder", None)
    return decoder if isinstance(decoder, nn.Module) and hasattr(decoder, "config") else body_of(model)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object. What was there comes back, which for `forward` may be accelerate's wrapper."""
    own = vars(owner)
    previous = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(previous)


def present_autocast(device: torch.device) -> torch.autocast:
    """With which a part of this pass can be run again later."""
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))


def plain_name(name: str) -> str:
    """A layer's name as it is without adapters."""
    return _WRAPPED.sub("", name)


def is_float_linear(module: nn.Module) -> bool:
    """Subclasses are left out, since many do more than multiply or read `weight` from outside."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def block_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers of the body's repeated blocks, by their names in the body. Adapters' own are left out."""
    body = body_of(model)
    adapters = {
        part
        for module in body.modules()
        for name in getattr(module, "adapter_layer_names", ())
        if isinstance(adapter := getattr(module, name, None), nn.Module)
        for part in adapter.modules()
    }
    layers = {
        name: module
        for name, module in body.named_modules()
        if (is_float_linear(module) or isinstance(module, QuantLinear)) and module not in adapters
    }
    if not hasattr(body, "config"):
        return layers
    return {name: module for name, module in layers.items() if _IN_A_BLOCK.search(name)}


def replace_module(root: nn.Module, name: str, new: nn.Module) -> None:
    """Swap a submodule, keeping the hook by which `device_map` moves its inputs."""
    old = root.get_submodule(name)
    root.set_submodule(name, new.train(old.training))
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def untie_if_apart(model: Any) -> None:
    """Once the head and the embedding differ, the config must say so, or loading would put one in the other's place."""
    head = model.get_output_embeddings() if hasattr(model, "config") else None
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
        apart = {f"{name}.weight" for name, module in model.named_modules() if module is head}
        model.all_tied_weights_keys = {k: v for k, v in model.all_tied_weights_keys.items() if k not in apart}
