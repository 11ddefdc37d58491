"""`load_model`: from an id or a folder to a quantized model, without ever holding the float one."""

import copy
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling import adapters, plugin
from hf_quzo.modeling.calibration import calibrate
from hf_quzo.modeling.convert import quantize
from hf_quzo.modeling.gguf.architectures import read_config
from hf_quzo.modeling.gguf.metadata import Metadata
from hf_quzo.modeling.gguf.prompting import Prompting
from hf_quzo.modeling.gguf.skeleton import Skeleton
from hf_quzo.modeling.gguf.templates import with_bos
from hf_quzo.modeling.gguf.tensors import load_gguf
from hf_quzo.modeling.gguf.vocabulary import Vocabulary
from hf_quzo.modeling.quantization_record import GGUF, METHOD, QuantizationRecord, check_activations, is_gguf
from hf_quzo.modeling.soundness import check_finite
from hf_quzo.modeling.weight_files import lazy_tensors
from hf_quzo.ollama_store import OllamaModel, names_ollama, read_ollama_model
from hf_quzo.repositories import HUB_OPTIONS, base_of, commit_in, commit_of, explaining, find_gguf, find_optional_file

logger = logging.getLogger(__name__)

_OTHER_ROUTES = {"config", "gguf_file", "state_dict", "trust_remote_code", "variant"}
LARGEST_FP32_WIDTH = 2560  # above it, fp32 embeddings would add gigabytes


def load_model(
    name: str | Path,
    weights: str | None = None,
    *,
    activations: str | None = None,
    dtype: torch.dtype | str | None = None,
    auto_class: Any = None,
    recipe: int | None = None,
    calibration: Iterable[Sequence[int]] | None = None,
    **options: Any,
) -> Any:
    """Open a float checkpoint, a GGUF file, a model that hf_quzo saved, or a PEFT adapter with its base.

    Args:
        name: A Hub id, a folder, a `.gguf` file, `owner/repo:Q4_K_M` for one on the Hub, or `ollama:NAME`.
        weights: "int8", "int4", "int2", "float8", or "none" to leave a float checkpoint as it is. Unset, a saved
            model keeps its own and a float one gets int8.
        activations: "int8", "float" or "auto". Unset, a saved model keeps its own.
        dtype: The compute type. Unset, a saved model keeps its own; a float checkpoint gets fp32 on a CPU, unless
            it is large, and its own type otherwise.
        auto_class: Such as `AutoModelForSequenceClassification`. Unset, the class is read from the config.
        recipe: 1 for the very codes that optimum-quanto gives, in the blocks' linear layers alone.
        calibration: Rows of token ids. A float checkpoint's int4 codes are rounded so that their errors cancel on them.
        options: Passed to `from_pretrained`, such as `device_map` or `revision`.

    Example:
        ```python
        model = load_model("HuggingFaceTB/SmolLM2-135M", weights="int4")
        model = load_model("SmolLM2-135M-Instruct-Q4_K_M.gguf")
        ```
    """
    name = os.path.expanduser(name)  # noqa: PTH111
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    check_activations(activations)
    if (path := find_gguf(name, **hub)) is not None:
        if weights not in (None, "none", GGUF) or (auto_class and not auto_class.__name__.endswith("ForCausalLM")):
            raise QuZOError(f"{name} keeps its own types and its own head. Leave `weights` and `auto_class` unset.")
        model, source = load_gguf(path, _in_ollama(name), dtype, options.get("device_map"))
        plugin.attach(model, activations, source)
        model.name_or_path = model.config.name_or_path = name
        model.hub_commit = commit_in(path)
    elif adapters.is_adapter(name, **hub):
        choices = {"weights": weights, "activations": activations, "dtype": dtype, "auto_class": auto_class}
        asked = {key: value for key, value in choices.items() if value is not None}
        asked |= {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        model = adapters.load_adapter(name, load_model, asked, hub)
    else:
        model = _load_checkpoint(name, weights, activations, dtype, auto_class, recipe, calibration, options)
    check_finite(model, name)
    return model


def _load_checkpoint(
    name: str,
    weights: str | None,
    activations: str | None,
    dtype: torch.dtype | str | None,
    auto_class: Any,
    recipe: int | None,
    calibration: Iterable[Sequence[int]] | None,
    options: dict[str, Any],
) -> Any:
    """A float model, which is quantized as it is read, or one that we saved."""
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    config = _read_config(name, **hub, trust_remote_code=options.get("trust_remote_code", False))
    saved = getattr(config, "quantization_config", None)
    modules = options.pop("modules", None)
    if saved is not None:
        _check_saved(name, saved, weights)
    elif weights != "none":
        options["quantization_config"] = QuantizationRecord(weights or "int8", activations, modules, recipe=recipe)
    if dtype is None and saved is None and options.get("device_map") in (None, "cpu"):
        dtype = default_dtype(config)
    model = _stream(auto_class or model_class(config), name, hub, dtype=dtype or config.dtype or "auto", **options)
    model.hub_commit = commit_of(name, **hub)
    if calibration is not None and saved is None and weights == "int4":
        calibrate(model, lazy_tensors(name, **hub) or {}, calibration)
    if saved is not None and activations is not None:
        quantize(model, activations=activations)
    return model


def _stream(model_type: Any, name: str, hub: dict[str, Any], **options: Any) -> Any:
    """`from_pretrained`, fed one tensor at a time. By itself it maps the files, whose pages then stay resident."""
    own = {key: value for key, value in options.items() if key in ("dtype", "quantization_config")}
    can_stream = own["dtype"] != "auto" and not any(map(options.get, _OTHER_ROUTES))
    tensors = lazy_tensors(name, **hub) if can_stream else None
    if not tensors:
        return model_type.from_pretrained(name, **options)
    rest = {key: value for key, value in options.items() if key not in own}
    config, unused = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **rest)
    if hasattr(model_type, "from_config"):  # an Auto class, which takes nothing but a name
        with torch.device("meta"):
            model_type = type(model_type.from_config(copy.deepcopy(config)))
    if not isinstance(config, model_type.config_class):  # one part of a larger model
        return model_type.from_pretrained(name, **options)
    if find_optional_file(name, "generation_config.json", **hub):
        unused.setdefault("generation_config", GenerationConfig.from_pretrained(name, **hub))
    else:
        unused.setdefault("generation_config", GenerationConfig.from_model_config(config))
    unused = {key: value for key, value in unused.items() if key not in (*HUB_OPTIONS, "name_or_path")}
    model = model_type.from_pretrained(None, config=config, state_dict=tensors, **unused | own)
    model.name_or_path = model.config.name_or_path = name
    return model


def default_dtype(config: Any) -> torch.dtype | None:
    """For a float checkpoint. None keeps its own."""
    is_small = getattr(config.get_text_config(), "hidden_size", 0) <= LARGEST_FP32_WIDTH
    return torch.float32 if is_small and not torch.cuda.is_available() else None


def _read_config(name: str, **options: Any) -> Any:
    if Path(name).is_dir() and not Path(name, options.get("subfolder", ""), "config.json").is_file():
        raise QuZOError(f"{name} holds no config.json, so it is not a model. Pass a saved model's folder or a Hub id.")
    with explaining(name):
        return AutoConfig.from_pretrained(name, **options)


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


def skeleton(config: Any) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        named = model_class(config)
        return named.from_config(config) if hasattr(named, "from_config") else named(config)


def load_tokenizer(name: str | Path, **hub: Any) -> Any:
    """Open the tokenizer of anything that `load_model` opens.

    Args:
        name: A Hub id, a folder, a `.gguf` file, `owner/repo:Q4_K_M` or `ollama:NAME`.
        hub: Options such as `revision` or `token`.

    Example:
        ```python
        tokenizer = load_tokenizer("SmolLM2-135M-Instruct-Q4_K_M.gguf")
        ```
    """
    name = os.path.expanduser(name)  # noqa: PTH111
    if (path := find_gguf(name, **hub)) is None and not find_optional_file(name, "tokenizer_config.json", **hub):
        name, hub = base_of(name)
        path = find_gguf(name, **hub)
    if path is not None:
        return _gguf_tokenizer(path, _in_ollama(name))
    with explaining(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when the files are missing
        raise QuZOError(f"{name} has no tokenizer. Save the model's tokenizer in the same folder.")
    return tokenizer


def _gguf_tokenizer(path: Path, ollama: OllamaModel | None) -> Any:
    metadata = Metadata(GGUFFile(path))
    vocabulary = Vocabulary(metadata.all, read_config(metadata).vocab_size)
    template = Prompting.of(vocabulary, ollama).template
    if template is None and ollama and "RENDERER" in ollama.commands:
        logger.warning("%s has no chat template but one that is built into Ollama. Give --chat_template.", ollama.name)
    return vocabulary.tokenizer(template)


def _in_ollama(name: str) -> OllamaModel | None:
    return read_ollama_model(name) if names_ollama(name) else None


def set_chat_template(tokenizer: Any, config: Any, template: str) -> None:
    """Give the tokenizer another template. On a GGUF file, a chat begins with BOS wherever llama.cpp would add one."""
    tokenizer.chat_template = template
    bos = tokenizer.bos_token_id
    if is_gguf(config) and bos is not None and tokenizer.encode("")[:1] == [bos]:
        tokenizer.chat_template = with_bos(template, tokenizer.special_tokens_map)


def load_config(name: str) -> Any:
    """The config of a model, or of an adapter's base."""
    if (path := find_gguf(name)) is None:
        base, hub = base_of(name)
        if (path := find_gguf(base, **hub)) is None:
            return _read_config(base, **hub)
    return Skeleton(GGUFFile(path)).model.config
