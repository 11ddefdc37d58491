"""Teaches `from_pretrained`, `save_pretrained` and Trainer our format. Importing this module registers it."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_quzo.errors import QuZOError, UntrainedHeadError
from hf_quzo.modeling.layers import as_rows, quantize_layer, set_activations
from hf_quzo.modeling.quantization_record import METHOD, QuantizationRecord
from hf_quzo.modeling.structure import block_layers, body_of, is_float_linear, plain_name, replace_module
from hf_quzo.quant.grids import grid_named
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.repositories import TASK_FILE, find_optional_file

logger = logging.getLogger(__name__)

_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")
HALF_TYPES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = True
    is_qat_trainable = True
    quantization_config: QuantizationRecord

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def quantized_element_size(self) -> float:
        return grid_named(self.quantization_config.weights).bits / 8

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        self.update_device_map(device_map)

    def update_device_map(self, device_map: Any) -> Any:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise QuZOError("Offloaded layers cannot be trained. Use a device_map of GPUs only, or fewer bits.")
        return device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        record, body = self.quantization_config, body_of(model)
        if self.pre_quantized and checkpoint_files:  # `load_model` gives none, and is how a new head is asked for
            _refuse_random_head(model)
        if record.modules is None:
            record.modules = dict.fromkeys(block_layers(model), record.weights)
        self._waiting = {body.get_submodule(name): grid_named(grid) for name, grid in record.modules.items()}
        if not self.pre_quantized:
            return
        for name in record.modules:
            old: Any = body.get_submodule(name)
            rows, columns = as_rows(old, old.weight).shape
            codes = Codes.empty(self._waiting.pop(old), (rows, columns), old.weight.dtype, "meta")
            layer = QuantLinear(codes, old.bias)
            if rank := record.pending.get(name):
                layer.pending_left = torch.empty(rows, rank, dtype=torch.float32, device="meta")
                layer.pending_right = torch.empty(rank, columns, dtype=torch.float32, device="meta")
            replace_module(body, name, layer)
        guards = [name.replace(".", r"\.") + r"\.weight$" for name in record.modules]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *guards}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, _dot, leaf = param_name.rpartition(".")
        return leaf == "weight" and model.get_submodule(owner) in self._waiting

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOnArrival(self)

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        keeps_fp32 = any(".pending_" in pattern for pattern in converter.target_patterns)
        return None if keeps_fp32 else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name, module in list(model.named_modules()):
            if module in self._waiting:  # absent from the checkpoint, so transformers has just initialised it
                replace_module(model, name, quantize_layer(module, self._waiting[module]))
        self._waiting = {}
        if self.pre_quantized:
            _check_all_loaded(model)
        for name, (owner, leaf) in _unsaved_buffers(model).items():
            if dtype := HALF_TYPES.get(self.quantization_config.half_buffers.get(name, "")):
                setattr(owner, leaf, getattr(owner, leaf).to(dtype))
        attach(model, self.quantization_config.activations)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        record = describe(model)
        state = model.state_dict()
        # An empty `weight` has the wrong shape for a float layer. That makes transformers raise when hf_quzo is not
        # imported, where it would otherwise fill the layer with random numbers.
        state |= {f"{name}.weight": torch.empty(0) for name in quantized_layers(model)}
        return state, {"hf_quzo_format_version": str(record.format_version)}


class _QuantizeOnArrival(ConversionOps):
    """Replaces each layer as its weight is read, so that the float model never exists."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.hf_quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        rest = {}
        for key, value in input_dict.items():
            if not self.hf_quantizer.param_needs_quantization(model, key):
                rest[key] = value
                continue
            name, weight = key.removesuffix(".weight"), value[0] if isinstance(value, list) else value
            old = model.get_submodule(name)
            if weight.shape != old.weight.shape:
                raise QuZOError(f"{key} has shape {tuple(weight.shape)}, which does not match the model's config.")
            replace_module(model, name, quantize_layer(old, self.hf_quantizer._waiting.pop(old), weight))
            missing_keys.discard(key)
        return rest


def _refuse_random_head(model: Any) -> None:
    """A model from `quzo train` answers in words. A pipeline would add a head to it that nothing has trained."""
    config, name = model.config, type(model).__name__
    is_unnamed = config.id2label == {0: "LABEL_0", 1: "LABEL_1"}
    is_new = name.endswith(_HEADS) and name not in (config.architectures or ())
    if is_new and is_unnamed and find_optional_file(config.name_or_path, TASK_FILE):
        raise UntrainedHeadError(
            f"{config.name_or_path} was tuned to answer in words, so as a {name} it would get a random head. For its "
            "answers use `quzo predict`. To train a new head, open it with hf_quzo.load_model(auto_class=...)."
        )


def _check_all_loaded(model: nn.Module) -> None:
    for name, layer in quantized_layers(model).items():
        for part, tensor in layer.named_buffers():
            if not getattr(tensor, "_is_hf_initialized", False):
                raise QuZOError(f"The checkpoint lacks {name}.{part}, so it is incomplete. Copy or download it again.")


def _unsaved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    modules = body_of(model).named_modules()
    return {
        f"{name}.{leaf}": (part, leaf) for name, part in modules for leaf in sorted(part._non_persistent_buffers_set)
    }


def describe(model: Any) -> QuantizationRecord:
    """Bring the record in the model's config up to date with its layers."""
    layers = {plain_name(name): layer for name, layer in quantized_layers(body_of(model)).items()}
    first = next(iter(layers.values()))
    dtypes = {name: str(getattr(getattr(*place), "dtype", "")) for name, place in _unsaved_buffers(model).items()}
    record = QuantizationRecord(
        weights=first.grid.name,
        activations="int8" if first.int8_activations else "float",
        modules={name: layer.grid.name for name, layer in layers.items()},
        pending={name: layer.pending_left.shape[1] for name, layer in layers.items() if layer.pending_left is not None},
        half_buffers={name: dtype for name, dtype in dtypes.items() if dtype in HALF_TYPES},
    )
    if hasattr(model, "config"):
        model.config.quantization_config = record
    return record


def attach(model: Any, activations: str | None) -> None:
    """Mark a model whose layers have been quantized as ours."""
    if not quantized_layers(model):
        raise QuZOError(f"{type(model).__name__} has no linear layers that hf_quzo can quantize.")
    set_activations(model, activations)
    record = describe(model)
    if hasattr(model, "config"):
        model.hf_quantizer, model.is_quantized, model.quantization_method = Quantizer(record), True, METHOD
    for name, module in body_of(model).named_modules():
        fused = not is_float_linear(module) and any(p.ndim == 3 for p in module.parameters(recurse=False))
        if fused and "expert" in name:
            logger.warning("Fused experts such as %s stay in float and are not tuned.", name)
            break
