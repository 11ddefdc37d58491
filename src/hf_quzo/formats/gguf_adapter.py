"""`export_gguf_adapter`: a LoRA of a few megabytes, for `llama-server --lora` and Ollama's `ADAPTER`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.formats.float_model import exporting_to
from hf_quzo.modeling.gguf import GGUFSource, gguf_source
from hf_quzo.modeling.gguf.adapter_file import write_adapter
from hf_quzo.modeling.gguf.dialect import standard_name
from hf_quzo.modeling.gguf.modelfile import modelfile
from hf_quzo.modeling.gguf.templates import BOS_PREFIX
from hf_quzo.modeling.structure import is_peft, without_peft
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.repositories import ADAPTER_GGUF, MODELFILE, name_in_ollama


@torch.no_grad()
def export_gguf_adapter(model: Any, tokenizer: Any, folder: str | Path) -> None:
    """Write `adapter.gguf`, and a `Modelfile` that puts it on its base. Nothing is rounded into the base's codes.

    Args:
        model: A GGUF model with a LoRA adapter. It is left as it is.
        tokenizer: The model's tokenizer.
        folder: Where to write.

    Example:
        ```python
        export_gguf_adapter(load_model("out"), load_tokenizer("out"), "out-lora")
        ```
    """
    source = gguf_source(model)
    if source is None or not is_peft(model) or model.active_peft_config.peft_type != "LORA":
        raise QuZOError("Only a LoRA adapter on a GGUF file can be a GGUF adapter. Tune one with --peft lora.")
    base = without_peft(model)
    if not base.name_or_path or any(layer.tuned for layer in quantized_layers(base).values()):
        raise QuZOError("This adapter's base was tuned too, so no other file fits it. Use --format gguf.")
    template = getattr(tokenizer, "chat_template", None)
    with exporting_to(folder, model) as draft:
        write_adapter(draft / ADAPTER_GGUF, source.file, source.map, dict(_changes(model, source)))
        sources = [f"FROM {name_in_ollama(base.name_or_path)}", f"ADAPTER ./{ADAPTER_GGUF}"]
        settings = source.prompting.modelfile_settings(template and template.removeprefix(BOS_PREFIX))
        (draft / MODELFILE).write_bytes(modelfile(sources, settings).encode())


def _changes(model: Any, source: GGUFSource) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    own_keys = {standard_name(source.file, key): key for key in source.file.tensors}
    for name, wrapper in without_peft(model).named_modules():
        if not hasattr(wrapper, "adapter_layer_names"):
            continue
        key = source.map.key_of(f"{name}.weight") or ""
        factors = _factors(name, wrapper, model.active_adapter)
        if key not in own_keys or key == "token_embd.weight":
            raise QuZOError(f"A GGUF adapter has no place for {name}. Use --format gguf.")
        yield own_keys[key], factors


def _factors(name: str, wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """The change of the weight is left·right."""
    is_plain = adapter in getattr(wrapper, "lora_A", ()) and adapter not in wrapper.lora_variant
    if not is_plain or wrapper.lora_B[adapter].bias is not None:
        raise QuZOError(f"{name} has more than a plain LoRA, which a GGUF adapter cannot hold. Use --format gguf.")
    return wrapper.lora_B[adapter].weight * wrapper.scaling[adapter], wrapper.lora_A[adapter].weight.detach()
