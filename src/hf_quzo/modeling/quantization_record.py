"""The record, kept in config.json, of how a model is quantized."""

from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.quant.grids import GRIDS, grid_named

METHOD = "quzo"
FORMAT_VERSION = 2
GGUF = "gguf"  # the `weights` of a model that keeps a file's own mix of types
ACTIVATIONS = ("auto", "int8", "float")


def check_activations(activations: str | None) -> str:
    if (activations or "auto") not in ACTIVATIONS:
        raise QuZOError(f"Unknown activations {activations!r}. Choose one of: {', '.join(ACTIVATIONS)}.")
    return activations or "auto"


@register_quantization_config(METHOD)
class QuantizationRecord(QuantizationConfigMixin):
    """How a model is quantized. Layers are named from its body, so that the codes also load under another head.

    Args:
        weights: The grid that was asked for, or "gguf".
        activations: "int8", "float" or "auto".
        modules: Each quantized layer's grid.
        pending: The rank of each layer's unrounded updates, if it has any.
        half_buffers: Buffers that are not saved, such as rotary frequencies, and that `model.to(dtype)` has rounded.
        format_version: Of the record that is being read.
        recipe: Decides `modules` until that is known.
        tied: Whether the head shares a quantized embedding's codes.
    """

    def __init__(
        self,
        weights: str = "int8",
        activations: str | None = None,
        modules: dict[str, str] | None = None,
        pending: dict[str, int] | None = None,
        half_buffers: dict[str, str] | None = None,
        format_version: int = FORMAT_VERSION,
        recipe: int | None = None,
        tied: bool = False,
        **_: Any,
    ) -> None:
        check_format_version(format_version, FORMAT_VERSION, "The model's config.json")
        self.quant_method = METHOD
        # A model that version 1 can hold stays at that, so that earlier releases open it.
        self.format_version = 1 if modules is not None and set(modules.values()) <= GRIDS.keys() else FORMAT_VERSION
        self.recipe = recipe if modules is None else self.format_version
        self.tied = tied
        self.weights = weights if weights == GGUF else grid_named(weights).name
        self.activations = check_activations(activations)
        self.modules = modules
        self.pending = pending or {}
        self.half_buffers = half_buffers or {}


def is_gguf(config: Any) -> bool:
    """Whether the config is that of a GGUF file, or of a model that came from one."""
    record = getattr(config, "quantization_config", None) or {}
    return dict(record).get("weights") == GGUF
