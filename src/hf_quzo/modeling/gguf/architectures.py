"""How llama.cpp describes each architecture: its metadata, its tensors' names, and their order of rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling.quantization_record import GGUF, METHOD

MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
ARCHITECTURES = {model_type: name for name, model_type in MODEL_TYPES.items()} | {"mistral": "llama"}
# An architecture's keys, and the fields of a config that they are.
FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
GEMMA_FIELDS = {"attention.sliding_window": "sliding_window", "final_logit_softcapping": "final_logit_softcapping"}
ROPE_FACTORS = "rope_freqs.weight"  # by which Llama 3.1 and later divide their rotary frequencies
_GEMMA_27B_BLOCKS = 62  # the one size whose attention is not scaled by the width of a head


def read_config(file: GGUFFile) -> Any:
    architecture = _architecture(file)
    own = {key.partition(".")[2]: value for key, value in file.metadata.items() if key.startswith(f"{architecture}.")}
    names = FIELDS | (GEMMA_FIELDS if architecture == "gemma3" else {})
    try:
        fields = {name: own[key] for key, name in names.items() if key in own}
        heads, width, blocks = own["attention.head_count"], own["embedding_length"], own["block_count"]
        fields = {"num_key_value_heads": heads, "head_dim": width // heads} | fields
        if (
            not 0 < blocks <= len(file.tensors)
            or max(fields["head_dim"], heads, width, own["feed_forward_length"]) > 2**20
        ):
            raise ValueError("sizes that its tensors cannot have")
        fields |= {"vocab_size": file.tensors["token_embd.weight"].shape[0], "rope_parameters": _rope(own)}
        fields |= {"tie_word_embeddings": "output.weight" not in file.tensors}
        fields |= {f"{name}_token_id": file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos")}
        if architecture == "gemma3":
            local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
            fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
            fields["query_pre_attn_scalar"] = gemma_attention_scale(own)
        elif architecture != "qwen2":
            fields["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
        if own.get("rope.dimension_count", fields["head_dim"]) != fields["head_dim"]:
            raise ValueError("rotary features for only a part of each head")
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise QuZOError(
            f"{file.path} has metadata that is missing or cannot be used: {error}. Convert it again."
        ) from None
    config = AutoConfig.for_model(MODEL_TYPES[architecture], **fields, pad_token_id=None, dtype=torch.float32)
    config.gguf_bytes = sum(tensor.size for tensor in file.tensors.values())
    config.quantization_config = {"quant_method": METHOD, "weights": GGUF, "file_bytes": config.gguf_bytes}
    return config


def gemma_attention_scale(own: dict[str, Any]) -> int:
    """A file does not hold it. llama.cpp goes by the number of blocks."""
    per_head = own["embedding_length"] // own["attention.head_count"]
    return per_head if own["block_count"] == _GEMMA_27B_BLOCKS else own.get("attention.key_length", per_head)


def tensor_namer(config: Any) -> Callable[[str], str | None]:
    """From a parameter's name in transformers to its name in a file."""
    import gguf

    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[config.model_type])
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    return lambda name: names.get_name(name, try_suffixes=(".weight", ".bias"))


def reordered(rows: Tensor, name: str, config: Any, *, for_file: bool) -> Tensor:
    """llama.cpp's llama has the two features of a rotary pair side by side, and transformers half a head apart."""
    if ARCHITECTURES[config.model_type] != "llama" or not name.rpartition(".")[0].endswith(("attn_q", "attn_k")):
        return rows
    pairs = config.head_dim // 2
    return rows.unflatten(0, (-1, 2, pairs) if for_file else (-1, pairs, 2)).transpose(1, 2).flatten(0, 2).contiguous()


def stored_offset(name: str, config: Any) -> float:
    """Gemma's norms multiply by 1 + weight, and a file holds the sum."""
    return float(config.model_type == "gemma3_text" and name.endswith("norm.weight"))


def _architecture(file: GGUFFile) -> str:
    architecture, kind = file.metadata.get("general.architecture"), file.metadata.get("general.type")
    if kind == "adapter" or "adapter.type" in file.metadata:
        raise QuZOError(
            f"{file.path} holds only an adapter. Give its base model, or merge them with llama-export-lora."
        )
    if kind == "mmproj" or architecture == "clip":
        raise QuZOError(f"{file.path} holds a vision projector. Give the language model that comes with it.")
    if not isinstance(architecture, str) or architecture not in MODEL_TYPES:
        raise QuZOError(
            f"{file.path} has the architecture {architecture!r}, and hf_quzo opens {', '.join(MODEL_TYPES)}. "
            "Tune the model's transformers checkpoint instead."
        )
    return architecture


def _rope(own: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or factor in (None, 0, 1):
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"rotary scaling of the type {kind!r}")
    original = own.get("rope.scaling.original_context_length", own["context_length"])
    return (
        rope
        | {"rope_type": kind, "factor": factor}
        | ({"original_max_position_embeddings": original} if kind == "yarn" else {})
    )
