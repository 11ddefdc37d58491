"""Tiny random GGUF files, written tensor by tensor in llama.cpp's own names and without any of hf_quzo's tables."""

import re
import zlib

import gguf
import numpy as np
from tiny import VOCABULARY

Q8_0 = gguf.GGMLQuantizationType.Q8_0
WIDTH = 64
HEADS = 4
HEAD = 16
INNER = 96
EXPERTS = 4
TOKENS = [*VOCABULARY, "ro", "<|im_start|>", "<|im_end|>", "<|fin|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3 if token.startswith("<") and len(token) > 1 else 1 for token in TOKENS],
    "tokenizer.ggml.merges": ["r o"],
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": CHATML,
}
KEYS = {
    "block_count": 4,
    "context_length": 512,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 500.0,
}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def norms(*names, size=WIDTH):
    return weights(**dict.fromkeys(names, (size,)))


def attention(head=HEAD, key_heads=2):
    keys = (key_heads * head, WIDTH)
    return weights(attn_q=(HEADS * head, WIDTH), attn_k=keys, attn_v=keys, attn_output=(WIDTH, HEADS * head))


def mlp(inner=INNER, suffix="", count=()):
    inward = (*count, inner, WIDTH)
    shapes = {"gate": inward, "up": inward, "down": (*count, WIDTH, inner)}
    return {f"ffn_{name}{suffix}.weight": shape for name, shape in shapes.items()}


def biases(tensors):
    return {name.replace(".weight", ".bias"): shape[:-1] for name, shape in tensors.items()}


def without(tensors, *prefixes):
    return {name: shape for name, shape in tensors.items() if not name.startswith(prefixes)}


NORMS = norms("attn_norm", "ffn_norm")
HEAD_NORMS = norms("attn_q_norm", "attn_k_norm", size=HEAD)
GEMMA_NORMS = NORMS | norms("post_attention_norm", "post_ffw_norm")
MIXTURE = mlp(suffix="_exps", count=(EXPERTS,)) | weights(ffn_gate_inp=(EXPERTS, WIDTH))
LLAMA = attention() | mlp() | NORMS
QWEN2 = LLAMA | without(biases(attention()), "attn_output")
QWEN3_MOE = attention() | MIXTURE | NORMS | HEAD_NORMS
GPT_OSS = attention() | MIXTURE | biases(attention() | MIXTURE) | norms("attn_norm", "post_attention_norm")
PHI3 = weights(attn_qkv=(8 * HEAD, WIDTH), attn_output=(WIDTH, WIDTH), ffn_up=(2 * INNER, WIDTH))
PHI3 |= weights(ffn_down=(WIDTH, INNER)) | NORMS
CONVOLUTION = {"shortconv.conv.weight": (WIDTH, 3), "shortconv.in_proj.weight": (3 * WIDTH, WIDTH)}
CONVOLUTION |= {"shortconv.out_proj.weight": (WIDTH, WIDTH)} | mlp() | NORMS
DELTA_NET = weights(attn_qkv=(8 * HEAD, WIDTH), attn_gate=(4 * HEAD, WIDTH), ssm_out=(WIDTH, 4 * HEAD))
DELTA_NET |= weights(ssm_alpha=(4, WIDTH), ssm_beta=(4, WIDTH), ssm_conv1d=(8 * HEAD, 4), ssm_norm=(HEAD,))
DELTA_NET |= {"ssm_a": (4,), "ssm_dt.bias": (4,)}
GATED_ATTENTION = attention() | HEAD_NORMS | weights(attn_q=(2 * HEADS * HEAD, WIDTH))
SHARED_EXPERT = mlp(suffix="_shexp") | weights(ffn_gate_inp_shexp=(WIDTH,))

EXPERT_COUNTS = {"expert_count": EXPERTS, "expert_used_count": 2}
EXPERT_KEYS = EXPERT_COUNTS | {"expert_feed_forward_length": INNER}
SECTIONS = {"rope.dimension_sections": [4, 2, 2, 0]}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
QWEN35_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": HEAD, "ssm.group_count": 2, "ssm.time_step_rank": 4}
QWEN35_KEYS |= {"ssm.inner_size": 4 * HEAD, "full_attention_interval": 2, "rope.dimension_count": 8}
QWEN35_KEYS |= {"rope.dimension_sections": [2, 1, 1, 0]}
GEMMA4_KEYS = {"attention.sliding_window": 8, "attention.sliding_window_pattern": [True, False, True, False]}
GEMMA4_KEYS |= {f"attention.{part}_length": 2 * HEAD for part in ("key", "value")}
GEMMA4_KEYS |= {f"attention.{part}_length_swa": HEAD for part in ("key", "value")}
GEMMA4_KEYS |= {"rope.dimension_count": 2 * HEAD, "rope.dimension_count_swa": HEAD, "rope.freq_base_swa": 100.0}
GEMMA4_KEYS |= {"embedding_length_per_layer_input": 0, "final_logit_softcapping": 5.0}
GEMMA4_ROPE = {"rope_freqs.weight": np.array([1.0] * 4 + [1e30] * 12, np.float32)}
PER_LAYER = weights(inp_gate=(32, WIDTH), proj=(WIDTH, 32)) | norms("post_norm")
GEMMA4_MIXTURE = weights(ffn_gate_up_exps=(EXPERTS, 2 * INNER, WIDTH)) | without(MIXTURE, "ffn_gate_e", "ffn_up")
GEMMA4_MIXTURE |= norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
GEMMA4_MIXTURE |= {"ffn_gate_inp.scale": (WIDTH,), "ffn_down_exps.scale": (EXPERTS,)}


def qwen35_blocks(rest):
    return [mixer | rest | norms("attn_norm", "post_attention_norm") for mixer in (DELTA_NET, GATED_ATTENTION)]


def gemma4_block(head, key_heads=2, inner=INNER):
    head_norms = norms("attn_q_norm", "attn_k_norm", size=head)
    return attention(head, key_heads) | mlp(inner) | GEMMA_NORMS | head_norms | weights(layer_output_scale=(1,))


def factors(*names):
    return {f"{name}.weight": np.linspace(1, 9 + place, 4, dtype=np.float32) for place, name in enumerate(names)}


# For each case: the architecture, its blocks (which repeat), its own keys, and its tensors outside the blocks.
CASES = {
    "llama": ("llama", [LLAMA], {}, {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}),
    "llama with an attention factor": ("llama", [LLAMA], {"rope.scaling.attn_factor": 1.3}, {}),
    "llama, stretched": ("llama", [LLAMA], {"rope.scaling.factor": 3.0}, weights(output=(len(TOKENS), WIDTH))),
    "mixtral": ("llama", [attention() | MIXTURE | NORMS], EXPERT_COUNTS, {}),
    "qwen2": ("qwen2", [QWEN2], YARN | {"rope.scaling.attn_factor": 0.8}, {}),
    "qwen2vl": ("qwen2vl", [QWEN2], SECTIONS, {}),
    "qwen3": ("qwen3", [LLAMA | HEAD_NORMS], {}, {}),
    "qwen3moe": ("qwen3moe", [QWEN3_MOE], EXPERT_KEYS, {}),
    "qwen3vl": ("qwen3vl", [LLAMA | HEAD_NORMS], {"rope.dimension_sections": [3, 3, 2, 0]}, {}),
    "qwen3vlmoe": ("qwen3vlmoe", [QWEN3_MOE], EXPERT_KEYS | {"rope.dimension_sections": [3, 3, 2, 0]}, {}),
    "qwen35": ("qwen35", qwen35_blocks(mlp()), QWEN35_KEYS, {}),
    "qwen35moe": (
        "qwen35moe",
        qwen35_blocks(MIXTURE | SHARED_EXPERT),
        QWEN35_KEYS | EXPERT_KEYS | {"expert_shared_feed_forward_length": INNER},
        {},
    ),
    "gemma3": (
        "gemma3",
        [LLAMA | HEAD_NORMS | GEMMA_NORMS],
        {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2, "rope.scaling.factor": 8.0}
        | {"rope.scaling.attn_factor": 1.2, "final_logit_softcapping": 5.0},
        {},
    ),
    "gemma3 without windows": ("gemma3", [LLAMA | HEAD_NORMS | GEMMA_NORMS], {}, {}),
    "gemma4": (
        "gemma4",
        [gemma4_block(head, inner=inner) | PER_LAYER for inner in (INNER, 2 * INNER) for head in (HEAD, 2 * HEAD)],
        GEMMA4_KEYS
        | {"embedding_length_per_layer_input": 32, "attention.shared_kv_layers": 2}
        | {"feed_forward_length": [INNER, INNER, 2 * INNER, 2 * INNER]},
        GEMMA4_ROPE
        | weights(per_layer_token_embd=(len(TOKENS), 128), per_layer_model_proj=(128, WIDTH))
        | norms("per_layer_proj_norm", size=32),
    ),
    "gemma4, mixed": (
        "gemma4",
        [gemma4_block(HEAD) | GEMMA4_MIXTURE, without(gemma4_block(2 * HEAD, 1), "attn_v") | GEMMA4_MIXTURE],
        GEMMA4_KEYS | EXPERT_KEYS | {"attention.head_count_kv": [2, 1, 2, 1]},
        GEMMA4_ROPE,
    ),
    "gpt-oss": (
        "gpt-oss",
        [GPT_OSS | weights(attn_sinks=(HEADS,))],
        EXPERT_KEYS | YARN | {"attention.sliding_window": 8},
        weights(output=(len(TOKENS), WIDTH)),
    ),
    "granite": (
        "granite",
        [LLAMA],
        {"logit_scale": 1.5, "residual_scale": 0.5, "embedding_scale": 3.0, "attention.scale": 0.15},
        {},
    ),
    "lfm2": (
        "lfm2",
        [CONVOLUTION, LLAMA | HEAD_NORMS],
        {"attention.head_count_kv": [0, 2, 0, 2], "shortconv.l_cache": 3},
        {"output_norm.weight": None} | norms("token_embd_norm"),
    ),
    "mistral3": (
        "mistral3",
        [LLAMA],
        YARN | {"attention.temperature_scale": 0.5, "rope.scaling.yarn_log_multiplier": 1.0},
        {},
    ),
    "mistral3, plain": ("mistral3", [LLAMA], {}, {}),
    "phi3": (
        "phi3",
        [PHI3],
        {"rope.dimension_count": 8, "rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": 1.2},
        factors("rope_factors_short", "rope_factors_long"),
    ),
    "smollm3": ("smollm3", [LLAMA], {}, {}),
}


def random_values(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(values - 1)
    if "norm" in name or "scale" in name:
        return 1 + values / 5
    return values / np.float32(shape[-1] ** 0.5)


def write_file(path, case="llama", keys=(), metadata=(), tensors=(), kind="Q8_0", frozen=(), renamed=str):
    """`keys` are the architecture's, and `metadata` has full names. A value of None leaves a key or a tensor out."""
    architecture, blocks, own_keys, outside = CASES[case]
    architecture = renamed(architecture)
    described = {f"{architecture}.{key}": value for key, value in (KEYS | own_keys | dict(keys)).items()}
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
    for key, value in (described | TOKENIZER | dict(metadata)).items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    shapes = weights(token_embd=(len(TOKENS), WIDTH)) | norms("output_norm") | outside
    for index in range(KEYS["block_count"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in blocks[index % len(blocks)].items()}
    for name, shape in (shapes | dict(tensors)).items():
        if shape is None:
            continue
        values = shape if isinstance(shape, np.ndarray) else random_values(name, shape)
        is_matrix = values.ndim > 1 and name.endswith(".weight") and not re.search(r"\.conv\.|conv1d|gate_inp", name)
        stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        if is_matrix and np.isfinite(values).all():  # so that a file in float holds the same model as one in Q8_0
            values = gguf.dequantize(gguf.quantize(values, Q8_0), Q8_0)
        if name in frozen:
            stored = gguf.GGMLQuantizationType.F16
        writer.add_tensor(renamed(name), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
