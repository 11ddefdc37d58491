"""For each architecture, the fields of a transformers config that make it compute what llama.cpp computes."""

from typing import Any

from hf_quzo.modeling.gguf.metadata import Metadata
from hf_quzo.modeling.gguf.rope import (
    ROPE_FACTORS,
    attention_factor,
    original_context,
    read_local_rope,
    read_rope,
    rope_factors,
)

Fields = dict[str, Any]
GEMMA_27B_BLOCKS = 62  # the one size whose attention is not scaled by the width of a head


def decoder(metadata: Metadata, *, partial_rope: bool = False, key_heads: int | None = None) -> Fields:
    """What they all have."""
    blocks = metadata.size("block_count")
    if blocks > len(metadata.tensors):
        metadata.refuse("block_count", "is none of the sizes that its tensors allow")
    width = metadata.size("embedding_length")
    heads = metadata.only_size("attention.head_count", metadata.per_block("attention.head_count"))
    key_heads = key_heads or metadata.only_size("attention.head_count_kv", _key_heads(metadata))
    if heads % key_heads:
        metadata.refuse("attention.head_count", f"is no multiple of its {key_heads} key heads (head_count_kv)")
    head_dim = metadata.size("attention.key_length", width // heads)
    metadata.expect("attention.value_length", head_dim)
    metadata.expect("attention.causal", True)
    return {
        "num_hidden_layers": blocks - metadata.count("nextn_predict_layers", 0),
        "max_position_embeddings": metadata.size("context_length"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": read_rope(metadata, head_dim, may_be_partial=partial_rope),
    }


def qwen2(metadata: Metadata) -> Fields:
    return decoder(metadata) | _mlp(metadata)


def qwen3(metadata: Metadata) -> Fields:
    return qwen2(metadata) | {"attention_bias": "blk.0.attn_q.bias" in metadata.tensors}


def qwen3_moe(metadata: Metadata) -> Fields:
    inner = metadata.size("expert_feed_forward_length")
    return decoder(metadata) | _experts(metadata) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def llama(metadata: Metadata) -> Fields:
    if metadata.count("expert_count", 0):
        return qwen2(metadata) | _experts(metadata) | {"model_type": "mixtral"}
    return qwen3(metadata) | {"mlp_bias": "blk.0.ffn_up.bias" in metadata.tensors}


def smollm3(metadata: Metadata) -> Fields:
    rotates = [(index + 1) % 4 != 0 for index in range(metadata.size("block_count"))]
    metadata.expect("attention.rope_pattern", rotates)
    return qwen3(metadata) | {"no_rope_layer_interval": 4}


def granite(metadata: Metadata) -> Fields:
    fields = qwen3(metadata)
    metadata.expect("rope.scaling.finetuned", True)  # which here says whether there is a rotary embedding at all
    return fields | {
        "mlp_bias": "blk.0.ffn_up.bias" in metadata.tensors,
        "logits_scaling": metadata.number("logit_scale"),
        "residual_multiplier": metadata.number("residual_scale", 0) or 1.0,
        "embedding_multiplier": metadata.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": metadata.number("attention.scale", 0) or fields["head_dim"] ** -0.5,
    }


def mistral3(metadata: Metadata) -> Fields:
    fields = qwen2(metadata)
    beta = metadata.number("attention.temperature_scale", 0)
    if not beta:  # as Mistral Small has it
        return fields | {"model_type": "mistral", "sliding_window": None}
    fields["rope_parameters"]["llama_4_scaling_beta"] = beta
    fields["rope_parameters"].setdefault("original_max_position_embeddings", original_context(metadata))
    return fields


def phi3(metadata: Metadata) -> Fields:
    fields = decoder(metadata, partial_rope=True) | _mlp(metadata)
    longest_short = fields["rope_parameters"].get("original_max_position_embeddings", original_context(metadata))
    return fields | {"original_max_position_embeddings": longest_short}


def gemma3(metadata: Metadata) -> Fields:
    fields = qwen3(metadata)
    fields |= _windows(metadata, period=6) | _softcap(metadata)
    local = read_local_rope(metadata, fields["head_dim"], 1e4)
    fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    is_27b = fields["num_hidden_layers"] == GEMMA_27B_BLOCKS
    per_head = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {"query_pre_attn_scalar": per_head if is_27b else fields["head_dim"]}


def gemma4(metadata: Metadata) -> Fields:
    windows = _windows(metadata, period=6)
    is_local = [kind == "sliding_attention" for kind in windows["layer_types"]]
    if is_local[-1] or not any(is_local):
        metadata.refuse("attention.sliding_window_pattern", "is not windows that end with a whole view")
    by_kind: dict[bool, list[int]] = {True: [], False: []}
    for local, heads in zip(is_local, _key_heads(metadata), strict=True):
        by_kind[local].append(heads)
    fields = decoder(metadata, key_heads=metadata.only_size("attention.head_count_kv", by_kind[True]))
    whole = {
        "head_dim": fields["head_dim"],
        "num_key_value_heads": metadata.only_size("attention.head_count_kv", by_kind[False]),
    }
    head_dim = metadata.size("attention.key_length_swa")
    metadata.expect("attention.value_length_swa", head_dim)
    metadata.expect("rope.dimension_count_swa", head_dim)
    shared = metadata.count("attention.shared_kv_layers", 0)
    inner = metadata.per_block("feed_forward_length")
    per_layer = metadata.tensors.get("per_layer_token_embd.weight")
    fields |= windows | _softcap(metadata)
    fields |= {
        "head_dim": head_dim,
        "per_layer_config": {index: whole for index, local in enumerate(is_local) if not local},
        "attention_k_eq_v": f"blk.{is_local.index(False)}.attn_v.weight" not in metadata.tensors,
        "num_kv_shared_layers": shared,
        "intermediate_size": metadata.only_size("feed_forward_length", inner[: len(inner) - shared]),
        "use_double_wide_mlp": inner[-1] == 2 * inner[0],
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": per_layer.shape[0] if per_layer else 1,
        "rope_parameters": {
            "full_attention": _proportional_rope(metadata, whole["head_dim"]),
            "sliding_attention": read_local_rope(metadata, head_dim, 1e4),
        },
    }
    if metadata.count("expert_count", 0):
        experts = _experts(metadata)
        fields["enable_moe_block"] = True
        fields["num_experts"] = experts["num_experts"]
        fields["top_k_experts"] = experts["num_experts_per_tok"]
        fields["moe_intermediate_size"] = metadata.size("expert_feed_forward_length")
    return fields


def gpt_oss(metadata: Metadata) -> Fields:
    fields = decoder(metadata) | _experts(metadata) | _windows(metadata, period=2)
    metadata.expect("rope.freq_base_swa", fields["rope_parameters"]["rope_theta"])
    inner = metadata.size("expert_feed_forward_length", metadata.get("feed_forward_length"))
    return fields | {"intermediate_size": inner}


def lfm2(metadata: Metadata) -> Fields:
    if metadata.count("attention.sliding_window", 0):
        metadata.refuse("attention.sliding_window", "hf_quzo cannot apply")
    fields = decoder(metadata, key_heads=_attending_key_heads(metadata))
    gate = metadata.tensors.get("blk.0.ffn_gate.weight")  # some files give the width before it was adjusted
    fields["norm_eps"] = fields.pop("rms_norm_eps")
    return fields | {
        "intermediate_size": gate.shape[0] if gate else metadata.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["full_attention" if heads else "conv" for heads in _key_heads(metadata)],
        "conv_L_cache": metadata.size("shortconv.l_cache"),
    }


def qwen35(metadata: Metadata) -> Fields:
    return _delta_net(metadata) | _mlp(metadata)


def qwen35_moe(metadata: Metadata) -> Fields:
    fields = _delta_net(metadata) | _experts(metadata)
    return fields | {
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
    }


def _delta_net(metadata: Metadata) -> Fields:
    fields = decoder(metadata, partial_rope=True, key_heads=_attending_key_heads(metadata))
    metadata.expect("ssm.v_head_reordered", True)
    key_heads = metadata.size("ssm.group_count")
    value_heads = metadata.size("ssm.time_step_rank")
    if value_heads % key_heads:
        metadata.refuse("ssm.time_step_rank", f"is no multiple of its {key_heads} groups")
    return fields | {
        "full_attention_interval": metadata.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


def _key_heads(metadata: Metadata) -> list[int]:
    return metadata.per_block("attention.head_count_kv", metadata.get("attention.head_count"))


def _attending_key_heads(metadata: Metadata) -> int:
    """In a hybrid, the blocks without attention may be given none."""
    return metadata.only_size("attention.head_count_kv", [heads for heads in _key_heads(metadata) if heads])


def _mlp(metadata: Metadata) -> Fields:
    return {"intermediate_size": metadata.only_size("feed_forward_length", metadata.per_block("feed_forward_length"))}


def _experts(metadata: Metadata) -> Fields:
    count = metadata.size("expert_count")
    used = metadata.size("expert_used_count")
    if used > count:
        metadata.refuse("expert_used_count", f"is more than its {count} experts")
    return {"num_experts": count, "num_experts_per_tok": used}


def _softcap(metadata: Metadata) -> Fields:
    return {"final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None}


def _windows(metadata: Metadata, period: int) -> Fields:
    """The pattern says for each block whether it has a window, or after how many blocks one has none."""
    key = "attention.sliding_window_pattern"
    window = metadata.count("attention.sliding_window", 0)
    if isinstance(metadata.get(key), list):
        is_local = [bool(flag) for flag in metadata.per_block(key)]
    else:
        period = metadata.count(key, period)
        is_local = [not period or (index + 1) % period != 0 for index in range(metadata.size("block_count"))]
    return {
        "sliding_window": window or metadata.size("context_length"),
        "layer_types": ["sliding_attention" if window and local else "full_attention" for local in is_local],
    }


def _proportional_rope(metadata: Metadata, head_dim: int) -> Fields:
    """Gemma 4 turns only the first frequencies. Its file divides the others by a huge factor."""
    factors = rope_factors(metadata, ROPE_FACTORS, head_dim)
    turning = factors.count(1.0)
    if any(factor < 1e20 for factor in factors[turning:]):
        metadata.refuse("rope.freq_base", f"comes with factors in {ROPE_FACTORS} that hf_quzo cannot apply")
    if attention_factor(metadata) != 1:
        metadata.refuse("rope.scaling.attn_factor", "hf_quzo cannot apply")
    metadata.expect("rope.scaling.factor", 1.0)
    return {
        "rope_type": "proportional",
        "rope_theta": metadata.number("rope.freq_base", 1e4),
        "partial_rotary_factor": turning / len(factors),
    }
