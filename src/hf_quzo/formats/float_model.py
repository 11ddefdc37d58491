"""`export_model`: writes an ordinary float model."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.layers import as_rows, float_layer
from hf_quzo.modeling.merge import check_mergeable, merged_float_layer
from hf_quzo.modeling.structure import is_peft, without_peft
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.repositories import ADAPTER_CONFIG, holds_our_model, outdated_weights
from hf_quzo.storage import refuse_inputs, writing_folder


@torch.no_grad()
def export_model(model: Any, folder: str | Path, dtype: torch.dtype | str | None = None) -> None:
    """Write the dequantized weights, with any adapter merged exactly, as a model that needs no hf_quzo.

    `model` is left as it is. The float copy is built in host memory, in `dtype` or the model's compute type.
    """
    if is_peft(model):
        check_mergeable(model)
    source = without_peft(model)
    folder = Path(folder).expanduser()
    refuse_inputs(folder, source.name_or_path)
    if (folder / ADAPTER_CONFIG).exists() or holds_our_model(folder):
        raise QuZOError(f"{folder} holds a tuned model. Export to another folder.")
    target_dtype = (getattr(torch, dtype, None) if isinstance(dtype, str) else dtype) if dtype else source.dtype
    if not isinstance(target_dtype, torch.dtype) or not target_dtype.is_floating_point:
        raise QuZOError(f"Cannot export as {dtype}. Choose float32, bfloat16 or float16.")
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        plain = type(source)(config).to(target_dtype)
    state: dict[str, Tensor] = {}
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay tied
    for key in plain.state_dict():
        if key in state:
            continue
        owner = key.rpartition(".")[0]
        original = _resolve(source, owner)
        module, shape = _as_float(original), plain.get_submodule(owner)
        for leaf in shape.state_dict().keys() & (shape._parameters.keys() | shape._buffers.keys()):
            tensor = getattr(module, leaf)
            value = as_rows(shape, tensor) if leaf == "weight" and type(module) is nn.Linear else tensor
            value = value.detach().to("cpu", target_dtype if value.is_floating_point() else None).contiguous()
            shared = copies.setdefault(id(tensor), (tensor, value))[1] if module is original else value
            state[f"{owner}.{leaf}".lstrip(".")] = shared
    head, embedding = plain.get_output_embeddings(), plain.get_input_embeddings()
    names = {module: f"{name}.weight" for name, module in plain.named_modules(remove_duplicate=False)}
    if head is not None and state[names[head]] is not state[names[embedding]]:
        config.tie_word_embeddings = False
    if source.can_generate():
        plain.generation_config = source.generation_config
    with writing_folder(folder, partial(outdated_weights, folder)) as draft:
        plain.save_pretrained(draft, state_dict=state)


def _resolve(root: nn.Module, name: str) -> nn.Module:
    """The submodule that is in use under `name`, which for `modules_to_save` is the trained copy."""
    module: Any = root
    for part in filter(None, name.split(".")):
        module = getattr(module, part)
        if "modules_to_save" in module._modules:
            module = module.modules_to_save[module.active_adapters[0]]
    return module


def _as_float(module: Any) -> nn.Module:
    if isinstance(module, QuantLinear):
        return float_layer(module, torch.float32)
    if "base_layer" not in module._modules:
        return module
    if isinstance(module.base_layer, QuantLinear):
        return merged_float_layer(module)
    merged = copy.deepcopy(module)
    merged.merge(safe_merge=True)
    return merged.base_layer
