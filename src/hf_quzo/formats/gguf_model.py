"""`export_gguf`: the codes as they are, as Q8_0 or Q4_1 blocks."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.formats.float_model import exporting_to, merged_codes
from hf_quzo.formats.gguf_vocabulary import vocabulary_metadata
from hf_quzo.gguf_file import NamedTensor, write_gguf
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.gguf.fields import GEMMA_27B_BLOCKS
from hf_quzo.modeling.gguf.modelfile import modelfile
from hf_quzo.modeling.gguf.prompting import Prompting
from hf_quzo.modeling.gguf.rope import ROPE_FACTORS
from hf_quzo.modeling.gguf.tensor_map import TensorMap
from hf_quzo.modeling.gguf.vocabulary import CHAT_TEMPLATE, Vocabulary
from hf_quzo.modeling.recipes import BLOCK, EIGHT_BITS, FOUR_BITS, shares_codes
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.repositories import GGUF_FILE, MODELFILE

# The architecture of each model type that goes to GGUF without having come from it.
EXPORTED = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3"}


@torch.no_grad()
def export_gguf(model: Any, tokenizer: Any, folder: str | Path, texts: Mapping[str, str] | None = None) -> list[str]:
    """Write `model.gguf` and a `Modelfile`, and return what was not exact.

    Args:
        model: One that came from a GGUF file, or a causal model, quantized or not, of an architecture that llama.cpp
            calls llama, qwen2, qwen3 or gemma3. It is left as it is.
        tokenizer: The model's tokenizer.
        folder: Where to write.
        texts: More metadata, by key.

    Example:
        ```python
        print(export_gguf(load_model("out"), load_tokenizer("out"), "out-gguf"))
        ```
    """
    with exporting_to(folder, model) as draft:
        model, notes = merged_codes(model)
        if source := gguf_source(model):
            template = getattr(tokenizer, "chat_template", None)  # an adapter may have been tuned with another
            own = {CHAT_TEMPLATE: template} if isinstance(template, str) else {}
            source.save(model, draft, texts={**own, **(texts or {})})
            return notes
        tensor_map = _tensor_map(model)
        metadata = _model_metadata(model.config, tensor_map.architecture)
        metadata |= vocabulary_metadata(tokenizer, model.get_input_embeddings().num_embeddings)
        metadata |= texts or {}
        prompting = Prompting.of(Vocabulary(metadata, model.get_input_embeddings().num_embeddings))
        metadata |= prompting.tokens.missing_stop(prompting.template)
        write_gguf(draft / GGUF_FILE, tensor_map.architecture, metadata, _tensors(model, tensor_map))
        (draft / MODELFILE).write_bytes(modelfile([f"FROM ./{GGUF_FILE}"], prompting.modelfile_settings()).encode())
    if any(getattr(part, "scale", None) is not None for part in model.modules() if hasattr(part, "codes")):
        notes.append("The codes are unchanged, and their scales were rounded to half precision.")
    return notes


def _tensor_map(model: Any) -> TensorMap:
    if model.config.model_type not in EXPORTED or not model.can_generate():
        kinds = ", ".join(EXPORTED)
        raise QuZOError(f"Only causal models of these types go to GGUF: {kinds}. Use --format float for this one.")
    return TensorMap(EXPORTED[model.config.model_type], model.config)


def _tensors(model: Any, tensor_map: TensorMap) -> Iterator[NamedTensor]:
    tensors: dict[str, Any] = dict(model.named_parameters())  # a tied head is not among them
    tied_head = model.get_output_embeddings() if shares_codes(model) else None
    for name, module in model.named_modules():
        if hasattr(module, "codes") and module is not tied_head:
            tensors[f"{name}.weight"] = module.matrix
    for name, tensor in tensors.items():
        key = tensor_map.key_of(name)
        if key is None:
            raise QuZOError(f"GGUF has no place for {name}. Use --format float for this model.")
        if not isinstance(tensor, Tensor) and tensor.group_size % BLOCK and not tensor.grid.gguf_type:
            tensor = tensor.dequantize()  # its rows are no whole number of blocks
        if isinstance(tensor, Tensor):
            data, kind = _narrowest(tensor.detach().float() + tensor_map.stored_offset(key))
        else:
            blocks = _as_blocks(tensor)
            data = blocks.data
            kind = blocks.grid.name
        yield key, tensor_map.rows_for_file(key, data).cpu().numpy(), kind
    rope = model.config.rope_parameters
    if rope.get("rope_type") in ("llama3", "longrope"):
        scaled = type(model.model.rotary_emb)(model.config).inv_freq  # the model's own may be in half precision
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        yield ROPE_FACTORS, (plain / scaled).numpy(), "F32"


def _as_blocks(codes: Layout) -> Layout:
    if codes.grid.gguf_type:
        return codes
    grid = BLOCK_GRIDS[FOUR_BITS if codes.grid.affine else EIGHT_BITS]
    blocks = Blocks.empty(grid, codes.shape, None, codes.data.device)
    repeats = codes.group_size // BLOCK
    for rows in codes.tiles():
        scale, shift = codes.scale_and_shift(rows)
        if shift is not None:
            shift = shift.repeat_interleave(repeats, 0)
        blocks.set_scales(rows, scale.repeat_interleave(repeats, 0), shift)
        blocks.write(rows, codes.read(rows).view(-1, BLOCK))
    return blocks


def _narrowest(values: Tensor) -> tuple[Tensor, str]:
    """A matrix takes two bytes a value where that loses nothing."""
    if values.ndim == 2:
        for dtype, kind in {torch.float16: "F16", torch.bfloat16: "BF16"}.items():
            if torch.equal(values.to(dtype).float(), values):
                return values.to(dtype).contiguous().view(torch.uint8), kind
    return values, "F32"


def _model_metadata(config: Any, architecture: str) -> dict[str, Any]:
    import gguf

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "attention.value_length": head_dim,
        "rope.dimension_count": head_dim,
    }
    if architecture == "gemma3":
        own |= _gemma_metadata(config)
    else:
        own |= _rope_metadata(config.rope_parameters)
        if window := getattr(config, "sliding_window", None):  # llama.cpp has none, which is the same within it
            own["context_length"] = min(window, config.max_position_embeddings)
    record = getattr(config, "quantization_config", None)
    kind = "F16"
    if record is not None:
        kind = EIGHT_BITS if record.weights == "int8" else FOUR_BITS
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    metadata["general.file_type"] = int(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    return metadata


def _gemma_metadata(config: Any) -> dict[str, Any]:
    is_27b = config.num_hidden_layers == GEMMA_27B_BLOCKS
    scale = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    usual = ["sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(config.num_hidden_layers)]
    local = config.rope_parameters["sliding_attention"]
    is_usual = config.query_pre_attn_scalar == scale and config.layer_types == usual and local["rope_type"] == "default"
    if not is_usual or config.rope_parameters["full_attention"]["rope_type"] not in ("default", "linear", "yarn"):
        raise QuZOError("llama.cpp would scale or window this Gemma's attention in another way. Use --format float.")
    own = _rope_metadata(config.rope_parameters["full_attention"])
    own["rope.freq_base_swa"] = float(local["rope_theta"])
    own["attention.sliding_window"] = config.sliding_window
    if config.final_logit_softcapping:
        own["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return own


def _rope_metadata(rope: dict[str, Any]) -> dict[str, Any]:
    kind = rope["rope_type"]
    own: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "longrope" and rope["short_factor"] == rope["long_factor"] and rope.get("attention_factor"):
        own["rope.scaling.attn_factor"] = float(rope["attention_factor"])
    elif kind not in ("default", "linear", "yarn", "llama3"):
        raise QuZOError(f"Rotary scaling of the type {kind!r} cannot go to GGUF. Use --format float.")
    return own
