"""Teaches `from_pretrained`, `save_pretrained` and Trainer our format. Importing this module registers it."""

import logging
import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_quzo.errors import QuZOError, UntrainedHeadError
from hf_quzo.modeling.gguf.source import GGUFSource, gguf_source
from hf_quzo.modeling.layers import set_activations
from hf_quzo.modeling.quantization_record import GGUF, METHOD, QuantizationRecord
from hf_quzo.modeling.recipes import (
    EXPERT_MATRICES,
    FOUR_BITS,
    modules_of,
    plan_modules,
    quantize_head,
    quantize_modules,
    quantized_module,
    shares_codes,
)
from hf_quzo.modeling.rotary import keep_frequencies
from hf_quzo.modeling.structure import body_of, is_float_linear, plain_name, replace_module
from hf_quzo.quant.fitting import fit_codes, stored_grid
from hf_quzo.quant.frozen import QuantEmbedding, QuantTable
from hf_quzo.quant.grids import grid_named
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
    source: GGUFSource | None = None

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
        record = self.quantization_config
        body = body_of(model)
        if self.pre_quantized and checkpoint_files:  # `load_model` gives none, and is how a new head is asked for
            _refuse_random_head(model)
        if record.modules is None:
            record.modules = plan_modules(model, record.weights, record.recipe)
        self._waiting = {body.get_submodule(name): grid for name, grid in record.modules.items()}
        self._arrived: dict[nn.Module, dict[str, Any]] = {}
        self._vocabulary: dict[nn.Module, str] = {}
        if not self.pre_quantized:
            for module, grid in self._waiting.items():
                if isinstance(module, nn.Embedding) and type(model.get_output_embeddings()) is nn.Linear:
                    self._vocabulary = {module: grid, model.get_output_embeddings(): grid}
            return
        for name in record.modules:
            old = body.get_submodule(name)
            layer: Any = quantized_module(old, self._waiting.pop(old), empty=True)
            if rank := record.pending.get(name):
                layer.pending_left = torch.empty(layer.out_features, rank, dtype=torch.float32, device="meta")
                layer.pending_right = torch.empty(rank, layer.in_features, dtype=torch.float32, device="meta")
            replace_module(body, name, layer)
        quantize_head(model, record.tied, empty=True)
        if shares_codes(model):
            model.get_output_embeddings().codes = None  # they are stored once
        guards = [name.replace(".", r"\.") + r"\.weight$" for name in (*record.modules, *quantized_layers(model))]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *guards}

    def param_needs_quantization(self, model: Any, param_name: str, **_options: Any) -> bool:
        owner, _, leaf = param_name.rpartition(".")
        if leaf not in ("weight", *EXPERT_MATRICES):
            return False
        module = model.get_submodule(owner)
        return module in self._vocabulary or (module in self._waiting and not isinstance(module, nn.Embedding))

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOnArrival(self)

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        keeps_fp32 = any(".pending_" in pattern for pattern in converter.target_patterns)
        return None if keeps_fp32 else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        head = model.get_output_embeddings()
        record = self.quantization_config
        if self.pre_quantized and isinstance(head, QuantLinear) and record.tied:
            head.codes = model.get_input_embeddings().codes
        if self.pre_quantized:
            _check_all_loaded(model)
        else:  # the vocabulary, fused experts, and any layer that the checkpoint lacks and transformers has initialised
            quantize_modules(model, self._waiting, self._arrived)
        self._waiting.clear()
        self._arrived.clear()
        self._vocabulary.clear()
        for name, (owner, leaf) in _unsaved_buffers(model).items():
            if dtype := HALF_TYPES.get(record.half_buffers.get(name, "")):
                setattr(owner, leaf, getattr(owner, leaf).to(dtype))
        attach(model, record.activations)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        record = describe(model)
        state = model.state_dict()
        # An empty `weight` has the wrong shape for a float layer. That makes transformers raise when hf_quzo is not
        # imported, where it would otherwise fill the layer with random numbers.
        state |= {
            f"{name}.weight": torch.empty(0)
            for name, part in model.named_modules()
            if isinstance(part, QuantLinear | QuantEmbedding)
        }
        for name, layer in quantized_layers(model).items():
            if record.tied and layer is model.get_output_embeddings():
                del state[f"{name}.codes"]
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
            left_over = self._quantize(model, key, value[0] if isinstance(value, list) else value)
            if left_over is not None:
                rest[key] = left_over
            missing_keys.discard(key)
        return rest

    def _quantize(self, model: Any, key: str, weight: Tensor) -> Tensor | None:
        """Returns what transformers is still to load under that key."""
        quantizer = self.hf_quantizer
        name, _, leaf = key.rpartition(".")
        old = model.get_submodule(name)
        if weight.shape != getattr(old, leaf).shape:
            if quantizer._vocabulary.pop(old, None) is None:
                raise QuZOError(f"{key} has shape {tuple(weight.shape)}, which does not match the model's config.")
            return weight  # back in transformers' hands, with its `ignore_mismatched_sizes`
        if old in quantizer._vocabulary:
            codes = fit_codes(weight, stored_grid(quantizer._vocabulary[old]))
            quantizer._arrived[old] = {leaf: codes}
            return _stand_in(codes.data, old.weight)
        if leaf == "weight":
            replace_module(model, name, quantized_module(old, quantizer._waiting.pop(old), {leaf: weight}))
        else:  # one of two matrices
            codes = fit_codes(weight.flatten(0, 1), stored_grid(quantizer._waiting[old]))
            quantizer._arrived.setdefault(old, {})[leaf] = codes
        return None


def _stand_in(codes: Tensor, weight: Tensor) -> Tensor:
    """Takes no memory. transformers still has to tie a head to its embedding, which it does unless the two differ."""
    checksum = zlib.crc32(codes.cpu().numpy().data).to_bytes(4)
    row = torch.tensor([*checksum], dtype=weight.dtype, device=codes.device).repeat(weight.shape[1] // 4)
    return row.expand(weight.shape)


def _refuse_random_head(model: Any) -> None:
    """A model from `quzo train` answers in words. A pipeline would add a head to it that nothing has trained."""
    config = model.config
    name = type(model).__name__
    is_unnamed = config.id2label == {0: "LABEL_0", 1: "LABEL_1"}
    is_new = name.endswith(_HEADS) and name not in (config.architectures or ())
    if is_new and is_unnamed and find_optional_file(config.name_or_path, TASK_FILE):
        raise UntrainedHeadError(
            f"{config.name_or_path} was tuned to answer in words, so as a {name} it would get a random head. For its "
            "answers use `quzo predict`. To train a new head, open it with hf_quzo.load_model(auto_class=...)."
        )


def _check_all_loaded(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantLinear | QuantTable):
            continue
        for part, tensor in layer.named_buffers(recurse=False):
            if part != "anchor" and not getattr(tensor, "_is_hf_initialized", False):
                raise QuZOError(f"The checkpoint lacks {name}.{part}, so it is incomplete. Copy or download it again.")


def _unsaved_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    modules = body_of(model).named_modules()
    return {
        f"{name}.{leaf}": (part, leaf)
        for name, part in modules
        for leaf in sorted(part._non_persistent_buffers_set - {"anchor"})
    }


def describe(model: Any) -> QuantizationRecord:
    """Bring the record in the model's config up to date with its layers."""
    layers = {plain_name(name): layer for name, layer in quantized_layers(body_of(model)).items()}
    grid = next(iter(layers.values())).grid.name
    weights = "int4" if grid == FOUR_BITS else grid
    dtypes = {name: str(getattr(getattr(*place), "dtype", "")) for name, place in _unsaved_buffers(model).items()}
    record = QuantizationRecord(
        weights=GGUF if gguf_source(model) else weights,
        tied=shares_codes(model),
        activations="int8" if any(layer.int8_activations for layer in layers.values()) else "float",
        modules=modules_of(model),
        pending={name: layer.pending_left.shape[1] for name, layer in layers.items() if layer.pending_left is not None},
        half_buffers={name: dtype for name, dtype in dtypes.items() if dtype in HALF_TYPES},
    )
    if hasattr(model, "config"):
        model.config.quantization_config = record
    return record


def attach(model: Any, activations: str | None, source: GGUFSource | None = None) -> None:
    """Mark a model whose layers have been quantized as ours. It keeps the GGUF file that it came from, if any."""
    if not quantized_layers(model):
        raise QuZOError(f"{type(model).__name__} has no linear layers that hf_quzo can quantize.")
    set_activations(model, activations)
    keep_frequencies(model)
    source = source or gguf_source(model)
    if hasattr(model, "config"):
        model.is_quantized = True
        model.quantization_method = METHOD
        model.hf_quantizer = Quantizer(QuantizationRecord())
        model.hf_quantizer.source = source
        model.hf_quantizer.quantization_config = describe(model)
    if source is not None:  # transformers lets a quantizer choose the tensors, but not the kind of file
        model.save_pretrained = partial(source.save, model)
    for name, module in body_of(model).named_modules():
        fused = not is_float_linear(module) and any(p.ndim == 3 for p in module.parameters(recurse=False))
        if fused and "expert" in name:
            logger.warning("Fused experts such as %s stay in float and are not tuned.", name)
            break
