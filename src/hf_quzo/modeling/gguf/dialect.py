"""Files that Ollama converted name some things in their own way, and leave out some that its engine assumes."""

import re
from typing import Any

from hf_quzo.gguf_file import GGUFFile, Stored

PRE = "tokenizer.ggml.pre"
_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
_TENSORS_OF = {
    "gptoss": {r"\.ffn_norm\.": ".post_attention_norm."},
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
}
_SPLITS = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken", "qwen35": "qwen35", "qwen35moe": "qwen35"}
_SPLITS |= dict.fromkeys(("qwen2vl", "qwen3vl", "qwen3vlmoe"), "qwen2")
_GEMMA_1B_BLOCKS = 26
_GEMMA_SCALED_CONTEXT = 131072


def standard_metadata(file: GGUFFile) -> dict[str, Any]:
    """The metadata as llama.cpp's converter would have written it."""
    own = str(file.metadata.get("general.architecture"))
    architecture = _ARCHITECTURES.get(own, own)
    metadata = {}
    for key, value in file.metadata.items():
        prefix, _, rest = key.partition(".")
        metadata[f"{architecture}.{_KEYS.get(rest, rest)}" if prefix == own else key] = value
    metadata["general.architecture"] = architecture
    if own == "gptoss":
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
    if own == "gemma3" and _is_ollamas_gemma3(file):
        _complete_gemma3(metadata)
    if own == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = "gemma4"
    if metadata.get(PRE, "default") == "default" and (split := _assumed_split(metadata)):
        metadata[PRE] = split
    return metadata


def standard_tensors(file: GGUFFile) -> dict[str, Stored]:
    """By the names that llama.cpp's converter would have given them."""
    return {standard_name(file, name): stored for name, stored in file.tensors.items()}


def standard_name(file: GGUFFile, name: str) -> str:
    renamings = _TENSORS | _TENSORS_OF.get(str(file.metadata.get("general.architecture")), {})
    for pattern, replacement in renamings.items():
        name = re.sub(pattern, replacement, name)
    return name


def _is_ollamas_gemma3(file: GGUFFile) -> bool:
    has_own_keys = any(key.startswith(("gemma3.rope.global.", "gemma3.vision.", "gemma3.mm.")) for key in file.metadata)
    return has_own_keys or "gemma3.attention.layer_norm_rms_epsilon" not in file.metadata


def _complete_gemma3(metadata: dict[str, Any]) -> None:
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    if metadata.get("gemma3.context_length") == _GEMMA_SCALED_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if metadata.get("gemma3.block_count") == _GEMMA_1B_BLOCKS:  # its file names a cap that the model does not have
        metadata.pop("gemma3.final_logit_softcapping", None)


def _assumed_split(metadata: dict[str, Any]) -> str | None:
    """For a file that does not say how words are split, where its family leaves no doubt."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if metadata.get("tokenizer.ggml.model") != "gpt2" or not isinstance(tokens, list):
        return None
    if "<|begin_of_text|>" in tokens and "<|start_header_id|>" in tokens:
        return "llama-bpe"
    return _SPLITS.get(metadata["general.architecture"])
