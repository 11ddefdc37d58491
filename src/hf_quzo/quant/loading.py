"""`load_model`: from an id or a folder to a quantized model, without ever holding the float one."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from hf_quzo.errors import QuZOError
from hf_quzo.quant import adapters
from hf_quzo.quant.convert import quantize
from hf_quzo.quant.files import reading_without_mmap
from hf_quzo.quant.format import METHOD, QuantizationRecord, check_activations

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
LARGEST_FP32_WIDTH = 2560  # above it, fp32 embeddings would add gigabytes


def load_model(
    name: str | Path,
    weights: str | None = None,
    *,
    activations: str | None = None,
    dtype: torch.dtype | str | None = None,
    auto_class: Any = None,
    **options: Any,
) -> Any:
    """Open a float checkpoint, a model that hf_quzo saved, or a PEFT adapter with its base.

    Args:
        name: A Hub id or a folder.
        weights: "int8", "int4", "int2", "float8", or "none" to leave a float checkpoint as it is. Unset, a saved
            model keeps its own and a float one gets int8.
        activations: "int8", "float" or "auto". Unset, a saved model keeps its own.
        dtype: The compute type. Unset, a saved model keeps its own; a float checkpoint gets fp32 on a CPU, unless
            it is large, and its own type otherwise.
        auto_class: Such as `AutoModelForSequenceClassification`. Unset, the class is read from the config.
        options: Passed to `from_pretrained`, such as `device_map` or `revision`.
    """
    name, hub = str(name), {key: options[key] for key in HUB_OPTIONS if key in options}
    check_activations(activations)
    if adapters.is_adapter(name, **hub):
        asked = {"weights": weights, "activations": activations, "dtype": dtype, "auto_class": auto_class}
        rest = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        return adapters.load_adapter(name, load_model, {k: v for k, v in asked.items() if v is not None} | rest, hub)
    config = _read_config(name, **hub, trust_remote_code=options.get("trust_remote_code", False))
    saved, modules = getattr(config, "quantization_config", None), options.pop("modules", None)
    if saved is not None:
        _check_saved(name, saved, weights)
    elif weights != "none":
        options["quantization_config"] = QuantizationRecord(weights or "int8", activations, modules)
    if dtype is None and saved is None and options.get("device_map") in (None, "cpu"):
        dtype = default_dtype(config)
    with reading_without_mmap():
        model = (auto_class or model_class(config)).from_pretrained(name, dtype=dtype or "auto", **options)
    return quantize(model, activations=activations) if saved is not None and activations is not None else model


def default_dtype(config: Any) -> torch.dtype | None:
    """For a float checkpoint. None keeps its own."""
    is_small = getattr(config.get_text_config(), "hidden_size", 0) <= LARGEST_FP32_WIDTH
    return torch.float32 if is_small and not torch.cuda.is_available() else None


def _read_config(name: str, **options: Any) -> Any:
    if Path(name).is_dir() and not Path(name, options.get("subfolder", ""), "config.json").is_file():
        raise QuZOError(f"{name} holds no config.json, so it is not a model. Pass a saved model's folder or a Hub id.")
    try:
        return AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise QuZOError(f"Cannot open the model {name!r}. Check the folder or the Hub id. ({reason})") from error


def _check_saved(name: str, saved: dict[str, Any], weights: str | None) -> None:
    if saved.get("quant_method") != METHOD:
        raise QuZOError(f"{name} is quantized with {saved.get('quant_method')}. Load the float original instead.")
    try:
        record = QuantizationRecord(**saved)
    except QuZOError as error:
        raise QuZOError(f"Cannot open {name}. {error}") from None
    if weights not in (None, "none", record.weights):
        raise QuZOError(f"{name} holds {record.weights} weights, not {weights}. Leave `weights` unset to keep them.")


def model_class(config: Any) -> Any:
    """The class that was saved, or failing that the language model for this architecture."""
    saved = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    headless = type(config).__name__.removesuffix("Config") + "Model"
    if saved is not None and not saved.__name__.endswith(("ForPreTraining", headless)):
        return saved
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM
