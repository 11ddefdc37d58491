"""The architectures that open, and the transformers config of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.gguf import fields
from hf_quzo.modeling.gguf.metadata import Metadata


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp describes a family of models.

    Args:
        models: The models that have it, for the manual.
        model_type: In transformers, unless `read` gives another.
        read: Gives the config's fields.
        adjacent_pairs: The two features of a rotary pair lie side by side. transformers has them half a head apart.
        norms_add_one: transformers' norms multiply by 1 + weight, and a file holds the sum.
    """

    models: str
    model_type: str
    read: Callable[[Metadata], fields.Fields]
    adjacent_pairs: bool = False
    norms_add_one: bool = False


ARCHITECTURES = {
    "llama": Architecture("Llama, Mistral, Mixtral, SmolLM2", "llama", fields.llama, adjacent_pairs=True),
    "qwen2": Architecture("Qwen2, Qwen2.5", "qwen2", fields.qwen2),
    "qwen2vl": Architecture("the text half of Qwen2-VL and Qwen2.5-VL", "qwen2", fields.qwen2),
    "qwen3": Architecture("Qwen3", "qwen3", fields.qwen3),
    "qwen3moe": Architecture("Qwen3's mixtures", "qwen3_moe", fields.qwen3_moe),
    "qwen3vl": Architecture("the text half of Qwen3-VL", "qwen3", fields.qwen3),
    "qwen3vlmoe": Architecture("the text half of Qwen3-VL's mixtures", "qwen3_moe", fields.qwen3_moe),
    "qwen35": Architecture("Qwen3.5", "qwen3_5_text", fields.qwen35, norms_add_one=True),
    "qwen35moe": Architecture("Qwen3.5's mixtures", "qwen3_5_moe_text", fields.qwen35_moe, norms_add_one=True),
    "gemma3": Architecture("Gemma 3", "gemma3_text", fields.gemma3, norms_add_one=True),
    "gemma4": Architecture("Gemma 4, dense and mixed", "gemma4_text", fields.gemma4),
    "gpt-oss": Architecture("gpt-oss", "gpt_oss", fields.gpt_oss),
    "granite": Architecture("Granite, dense", "granite", fields.granite, adjacent_pairs=True),
    "lfm2": Architecture("LFM2, dense", "lfm2", fields.lfm2),
    "mistral3": Architecture("Ministral 3, Mistral Small 3", "ministral3", fields.mistral3, adjacent_pairs=True),
    "phi3": Architecture("Phi-3, Phi-3.5, Phi-4", "phi3", fields.phi3),
    "smollm3": Architecture("SmolLM3", "smollm3", fields.smollm3, adjacent_pairs=True),
}
EMBEDDING = "token_embd.weight"


def read_config(metadata: Metadata) -> Any:
    architecture = _architecture(metadata)
    if EMBEDDING not in metadata.tensors:
        raise QuZOError(f"{metadata.path} lacks {EMBEDDING}, so it is no whole model. Copy or download it again.")
    size = metadata.tensors[EMBEDDING].shape[0]
    settings = {
        "model_type": architecture.model_type,
        "vocab_size": size,
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
        "pad_token_id": None,
        "dtype": torch.float32,
    }
    for name in ("bos_token_id", "eos_token_id"):
        index = metadata.all.get(f"tokenizer.ggml.{name}")
        settings[name] = index if index in range(size) else None
    settings |= architecture.read(metadata)
    metadata.refuse_unread()
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:  # transformers' checks of a config raise errors with no common base
        cause = " ".join(str(error).split())
        raise QuZOError(f"{metadata.path} has metadata that cannot be used ({cause}). Convert it again.") from None


def _architecture(metadata: Metadata) -> Architecture:
    kind = metadata.all.get("general.type")
    if kind == "adapter" or "adapter.type" in metadata.all:
        raise QuZOError(
            f"{metadata.path} holds only an adapter. Give its base model, or merge them with llama-export-lora."
        )
    if kind == "mmproj" or metadata.architecture == "clip":
        raise QuZOError(f"{metadata.path} holds a vision projector. Give the language model that comes with it.")
    if metadata.architecture not in ARCHITECTURES:
        raise QuZOError(
            f"{metadata.path} has the architecture {metadata.architecture!r}, and hf_quzo opens "
            f"{', '.join(ARCHITECTURES)}. Tune the model's transformers checkpoint instead."
        )
    return ARCHITECTURES[metadata.architecture]
