"""`export_model`: writes an ordinary float model."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.layers import as_rows, float_layer
from hf_quzo.modeling.merge import check_mergeable, merge_adapter, merged_float_layer
from hf_quzo.modeling.structure import is_peft, without_peft
from hf_quzo.quant.frozen import FrozenLinear
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.quant.read_only import ReadOnly
from hf_quzo.repositories import ADAPTER_CONFIG, GGUF_FILE, holds_our_model, outdated_weights
from hf_quzo.sharing import remove_local_paths
from hf_quzo.storage import refuse_inputs, writing_folder


def export_model(model: Any, folder: str | Path, dtype: torch.dtype | str | None = None) -> None:
    """Write the dequantized weights, with any adapter merged exactly, as a model that needs no hf_quzo.

    Args:
        model: A quantized model, with or without an adapter. It is left as it is.
        folder: Where to write. It must not hold a tuned model.
        dtype: Of the float copy, which is built in host memory. Unset, the model's compute type.

    Example:
        ```python
        export_model(load_model("out"), "out-float", "bfloat16")
        ```
    """
    with exporting_to(folder, model) as draft:
        plain, state = float_state(model, dtype)
        plain.save_pretrained(draft, state_dict=state)


@contextlib.contextmanager
def exporting_to(folder: str | Path, model: Any) -> Iterator[Path]:
    """Yields a draft, whose files replace the folder's at the end."""
    folder = Path(folder).expanduser()
    for place in (folder, folder / GGUF_FILE):
        refuse_inputs(place, without_peft(model).name_or_path)
    if (folder / ADAPTER_CONFIG).exists() or holds_our_model(folder):
        raise QuZOError(f"{folder} holds a tuned model. Export to another folder.")
    with writing_folder(folder, partial(outdated_weights, folder)) as draft:
        yield draft
        remove_local_paths(draft)


@torch.no_grad()
def float_state(
    model: Any, dtype: torch.dtype | str | None, leaving: Container[str] = ()
) -> tuple[Any, dict[str, Tensor]]:
    """An ordinary model without weights, and its weights, but for those that `leaving` names."""
    if is_peft(model):
        check_mergeable(model)
    source = without_peft(model)
    target_dtype = _float_type(dtype or source.dtype)
    if (origin := gguf_source(source)) and origin.map.value_head_order() is not None:
        raise QuZOError("This GGUF file orders its value heads in a way that transformers cannot. Keep it as GGUF.")
    config = copy.deepcopy(source.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        plain = type(source)(config).to(target_dtype)
    state: dict[str, Tensor] = {}
    copies: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay tied
    leaves: dict[str, list[str]] = defaultdict(list)
    for key in plain.state_dict():
        if key not in leaving:
            owner, _, leaf = key.rpartition(".")
            leaves[owner].append(leaf)
    for owner in leaves:
        original = _resolve(source, owner)
        module = _as_float(original)
        for leaf in leaves[owner]:
            tensor = getattr(module, leaf)
            value = tensor.dequantize() if isinstance(tensor, ReadOnly) else tensor
            if leaf == "weight" and type(module) is nn.Linear:
                value = as_rows(plain.get_submodule(owner), value)
            value = value.detach().to("cpu", target_dtype if value.is_floating_point() else None).contiguous()
            if module is original:
                _, value = copies.setdefault(id(tensor), (tensor, value))
            state[f"{owner}.{leaf}".lstrip(".")] = value
    head = plain.get_output_embeddings()
    names = {module: f"{name}.weight" for name, module in plain.named_modules(remove_duplicate=False)}
    if head is not None and state[names[head]] is not state[names[plain.get_input_embeddings()]]:
        config.tie_word_embeddings = False
    if source.can_generate():
        plain.generation_config = source.generation_config
    return plain, state


def _float_type(asked: torch.dtype | str) -> torch.dtype:
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise QuZOError(f"Cannot export as {asked}. Choose float32, bfloat16 or float16.")
    return dtype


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
    if isinstance(module.base_layer, QuantLinear | FrozenLinear):
        return merged_float_layer(module)
    merged = copy.deepcopy(module)
    merged.merge(safe_merge=True)
    return merged.base_layer


def merged_codes(model: Any) -> tuple[Any, list[str]]:
    """A model that is codes alone, for a format that takes those, and what was lost on the way."""
    notes = []
    if is_peft(model):
        model = merge_adapter(copy.deepcopy(model))
        notes.append("The adapter was rounded into the codes.")
    if any(layer.pending_left is not None for layer in quantized_layers(model).values()):
        raise QuZOError("This checkpoint has updates that are not rounded in yet. Finish the run, or export as float.")
    if any(layer.grid.name == "float8" for layer in quantized_layers(model).values()):
        raise QuZOError("float8 codes cannot be carried over. Export as float, or tune with int8 or int4 weights.")
    return model, notes
