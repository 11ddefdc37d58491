"""A file's rotary embedding, as the `rope_parameters` of a config."""

import math
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.gguf.metadata import Metadata
from hf_quzo.modeling.gguf.values import read_floats

# Tensors by which the frequencies are divided: Llama 3.1's, and Phi-3's for short and for long texts.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)


def read_rope(metadata: Metadata, head_dim: int, *, may_be_partial: bool = False) -> dict[str, Any]:
    width = metadata.size("rope.dimension_count", head_dim)
    if width % 2 or width > head_dim or (width < head_dim and not may_be_partial):
        metadata.refuse("rope.dimension_count", f"does not suit heads of {head_dim}")
    rope: dict[str, Any] = {"rope_theta": metadata.number("rope.freq_base", 1e4)}
    if may_be_partial:
        rope["partial_rotary_factor"] = width / head_dim
    kind = metadata.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        metadata.refuse("rope.scaling.type", "hf_quzo cannot apply")
    factor = metadata.number("rope.scaling.factor", 0) or metadata.number("rope.scale_linear", 0)
    if kind == "none" or not factor:
        factor = 1.0
    has_factors = not metadata.tensors.keys().isdisjoint(ROPE_TENSORS)
    if kind == "yarn" and factor != 1:
        if has_factors:
            metadata.refuse("rope.scaling.type", "cannot be joined with a tensor of rotary factors")
        return rope | _yarn(metadata, factor)
    if has_factors or attention_factor(metadata) != 1:
        return rope | _divided(metadata, width, factor)
    if factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    return rope | {"rope_type": "default"}


def read_local_rope(metadata: Metadata, head_dim: int, base: float) -> dict[str, Any]:
    """That of blocks with a sliding window, which are not stretched."""
    rope = {"rope_theta": metadata.number("rope.freq_base_swa", base)}
    if attention_factor(metadata) == 1:
        return rope | {"rope_type": "default"}
    ones = [1.0] * (head_dim // 2)
    return rope | _longrope(metadata, ones, ones, metadata.size("context_length"))


def attention_factor(metadata: Metadata) -> float:
    return metadata.number("rope.scaling.attn_factor", 1.0)


def original_context(metadata: Metadata) -> int:
    return metadata.count("rope.scaling.original_context_length", 0) or metadata.size("context_length")


def rope_factors(metadata: Metadata, name: str, width: int) -> list[float]:
    """1 for each frequency, where the file has no such tensor."""
    if name not in metadata.tensors:
        return [1.0] * (width // 2)
    factors = read_floats(metadata.tensors[name])
    if factors.shape != (width // 2,) or not factors.isfinite().all() or not factors.gt(0).all():
        raise QuZOError(f"{metadata.path} is damaged: {name} is not {width // 2} numbers above 0. Convert it again.")
    return factors.tolist()


def _yarn(metadata: Metadata, factor: float) -> dict[str, Any]:
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context(metadata)}
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = (1 + growth) * attention_factor(metadata)
    if metadata.architecture == "mistral3":  # llama.cpp reads these for no other
        rope["beta_fast"] = metadata.number("rope.scaling.yarn_beta_fast", 32)
        rope["beta_slow"] = metadata.number("rope.scaling.yarn_beta_slow", 1)
        magnitude /= 1 + growth * metadata.number("rope.scaling.yarn_log_multiplier", 0)
    return rope | {"attention_factor": magnitude}


def _divided(metadata: Metadata, width: int, factor: float) -> dict[str, Any]:
    """transformers' "longrope" divides each frequency by a factor of its own, so it holds any that a file has."""
    has_two = LONG_FACTORS in metadata.tensors and ROPE_FACTORS not in metadata.tensors
    names = (SHORT_FACTORS, LONG_FACTORS) if has_two else (ROPE_FACTORS, ROPE_FACTORS)
    short, long = ([factor * own for own in rope_factors(metadata, name, width)] for name in names)
    longest_short = original_context(metadata) if has_two else metadata.size("context_length")
    return _longrope(metadata, short, long, longest_short)


def _longrope(metadata: Metadata, short: list[float], long: list[float], longest_short: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": longest_short,
        "factor": metadata.size("context_length") / longest_short,
        "attention_factor": attention_factor(metadata),
    }
