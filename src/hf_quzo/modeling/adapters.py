"""PEFT folders that also record how their base was quantized."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.modeling import plugin
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.layers import float_layer
from hf_quzo.modeling.recipes import float_embedding, float_vocabulary
from hf_quzo.modeling.structure import body_of, plain_name, replace_module, without_peft
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.quant.frozen import QuantEmbedding
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.repositories import (
    ADAPTER_CONFIG,
    BASE_FOLDER,
    BASE_RECORD,
    WEIGHTS_FILE,
    commit_of,
    find_file,
    find_optional_file,
)

FORMAT_VERSION = 2


def fingerprint(model: nn.Module) -> str:
    """A digest of the body's codes, the same with or without adapters."""
    digest = hashlib.sha256()
    for layer in quantized_layers(body_of(model)).values():
        digest.update(layer.codes.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def float_modules_to_save(model: nn.Module) -> None:
    """PEFT trains a copy of each of `modules_to_save`, and a copy of codes has nothing to train."""
    for name, module in list(model.named_modules()):
        if ".modules_to_save." in name and isinstance(module, QuantLinear):
            replace_module(model, name, float_layer(module).requires_grad_(True))
        elif ".modules_to_save." in name and isinstance(module, QuantEmbedding):
            replace_module(model, name, float_embedding(module))


def add_adapter(model: Any, config: Any) -> Any:
    """`peft.get_peft_model`, with float weights for whatever it trains whole."""
    from peft import get_peft_model

    if getattr(config, "trainable_token_indices", None):
        float_vocabulary(model)
    model = get_peft_model(model, config)
    float_modules_to_save(model)
    return model


def save_base_record(model: nn.Module, folder: str | Path) -> None:
    """Write the record beside a saved adapter, and the base too when its name would not bring back its codes."""
    base = without_peft(model)
    layers = quantized_layers(model).values()
    if not layers:
        return
    embedded = not base.name_or_path or any(layer.tuned for layer in layers)
    if embedded:
        _save_base(base, Path(folder, BASE_FOLDER))
    quantization = plugin.describe(base)
    record = {
        "format_version": quantization.format_version,
        "weights": quantization.weights,
        "activations": quantization.activations,
        "modules": quantization.modules,
        "dtype": str(base.dtype).removeprefix("torch."),
        "model_class": type(base).__name__,
        "config": {key: getattr(base.config, key, None) for key in ("id2label", "pad_token_id", "problem_type")},
        "codes_sha256": fingerprint(model),
        "embedded": embedded,
        "revision": None if embedded else revision_of(base),
    }
    Path(folder, BASE_RECORD).write_text(json.dumps(record, indent=2))


def revision_of(model: Any) -> str | None:
    """The Hub commit that the model came from. `load_model` notes it, and otherwise the cache knows the latest."""
    return getattr(model, "hub_commit", None) or commit_of(model.name_or_path)


def _save_base(base: Any, folder: Path) -> None:
    from safetensors.torch import save_file

    if source := gguf_source(base):
        source.save(base, folder)
        return
    adapter_parts = {name for module in base.modules() for name in getattr(module, "adapter_layer_names", ())}
    tensors = dict([*base.named_parameters(), *base.named_buffers()])  # tied weights appear once
    persistent = {plain_name(name) for name in base.state_dict()}
    state = {
        plain_name(name): tensor.detach().contiguous()
        for name, tensor in tensors.items()
        if adapter_parts.isdisjoint(name.split(".")) and plain_name(name) in persistent
    }
    state |= {f"{plain_name(name)}.weight": torch.empty(0) for name in quantized_layers(base)}
    if plugin.describe(base).tied:
        state = {name: tensor for name, tensor in state.items() if name != "lm_head.codes"}
    base.config.dtype = base.dtype
    base.config.architectures = [type(base).__name__]
    base.config.save_pretrained(folder)
    save_file(state, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def is_adapter(name: str, **hub: Any) -> bool:
    return find_optional_file(name, ADAPTER_CONFIG, **hub) is not None


def load_adapter(name: str, load_base: Callable[..., Any], asked: dict[str, Any], hub: dict[str, Any]) -> Any:
    """Load the base as it was recorded, except where `asked` says otherwise, and put the adapter on it."""
    from peft import PeftConfig, set_peft_model_state_dict

    config = PeftConfig.from_pretrained(name, **hub)
    path = find_file(name, BASE_RECORD, **hub)
    if (weights_path := find_file(name, "adapter_model.safetensors", **hub)) is None:
        raise QuZOError(f"{name} holds no adapter_model.safetensors. Save the adapter in the safetensors format.")
    file = open_weights(weights_path)
    if asked.get("weights") == "none" and path is not None:
        del asked["weights"]
    base_name = config.base_model_name_or_path
    if path is None:
        base = load_base(base_name, **asked, revision=config.revision)
    else:
        record = json.loads(path.read_bytes())
        check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
        options = _recorded_options(record) | asked
        if options["weights"] != record["weights"]:
            del options["modules"]
        if record["embedded"]:
            base = load_base(name, **options | hub | {"subfolder": str(Path(hub.get("subfolder", ""), BASE_FOLDER))})
            base.name_or_path = base.config.name_or_path = ""
        else:
            base = load_base(base_name, **options, revision=record.get("revision"))
        if options["weights"] == record["weights"] and "dtype" not in asked:
            _check_same_base(base, record, name)
    tensors = {key: file.get_tensor(key) for key in file.keys()}
    _fit_vocabulary(base, tensors)
    # Of a prompt that a network produces, PEFT saves the output alone, which can be used but not trained further.
    config.inference_mode = getattr(config, "prefix_projection", False) or config.peft_type == "P_TUNING"
    config.base_model_name_or_path = None
    model = add_adapter(base, config)
    set_peft_model_state_dict(model, tensors)
    return model.eval()


def _fit_vocabulary(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    """PEFT saves embeddings that were resized, and leaves it to the loader to make room for them."""
    embedding = base.get_input_embeddings()
    names = tuple(f"{name}.weight" for name, module in base.named_modules() if module is embedding)
    for key, tensor in tensors.items():
        if plain_name(key).endswith(names) and len(tensor) != embedding.num_embeddings:
            with torch.random.fork_rng():
                base.resize_token_embeddings(len(tensor), mean_resizing=False)
            return


def _recorded_options(record: dict[str, Any]) -> dict[str, Any]:
    options = {key: record[key] for key in ("weights", "activations", "modules", "dtype")}
    options["auto_class"] = getattr(transformers, record["model_class"], None)
    options |= {key: value for key, value in record["config"].items() if value is not None}
    if "id2label" in options:
        options["id2label"] = {int(index): label for index, label in options["id2label"].items()}
    return options


def _check_same_base(base: Any, record: dict[str, Any], name: str) -> None:
    if fingerprint(base) != record["codes_sha256"]:
        raise QuZOError(
            f"{base.name_or_path} no longer has the weights that the adapter in {name} was trained on. Load the right "
            "base with load_model, and apply the adapter with peft.PeftModel.from_pretrained(base, adapter)."
        )
