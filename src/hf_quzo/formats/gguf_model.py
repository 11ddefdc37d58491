"""`export_gguf`: the codes as they are, as Q8_0 or Q4_1 blocks."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.formats.float_model import exporting_to, merged_codes
from hf_quzo.modeling.gguf import architectures, gguf_source, vocabulary
from hf_quzo.modeling.recipes import BLOCK, EIGHT_BITS, FOUR_BITS, shares_codes
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.repositories import GGUF_FILE, MODELFILE, MODELFILE_MARK

# Two tokenizers that agree on this split words, digits, spaces and other scripts alike.
_SAMPLE = "Hello WORLD'S we'll pay $12345.67 (or 8%)...\n\n\tdef camelCase(x):\r\n    return x/2  # naïve 日本語 😀 \n"


@torch.no_grad()
def export_gguf(model: Any, tokenizer: Any, folder: str | Path, texts: Mapping[str, str] | None = None) -> list[str]:
    """Write `model.gguf` and a `Modelfile`, and return what was not exact.

    Args:
        model: A causal model, quantized or not, of an architecture that llama.cpp calls llama, qwen2, qwen3 or
            gemma3. It is left as it is.
        tokenizer: The model's tokenizer.
        folder: Where to write.
        texts: More metadata, by key.

    Example:
        ```python
        print(export_gguf(load_model("out"), load_tokenizer("out"), "out-gguf"))
        ```
    """
    import gguf

    with exporting_to(folder, model) as draft:
        model, notes = merged_codes(model)
        if source := gguf_source(model):
            template = getattr(tokenizer, "chat_template", None)  # an adapter may have been tuned with another
            own = {"tokenizer.chat_template": template} if isinstance(template, str) else {}
            source.save(model, draft, texts={**own, **(texts or {})})
            return notes
        if model.config.model_type not in architectures.ARCHITECTURES or not model.can_generate():
            kinds = ", ".join(architectures.ARCHITECTURES)
            raise QuZOError(f"Only causal models of these types go to GGUF: {kinds}. Use --format float for this one.")
        writer = gguf.GGUFWriter(draft / GGUF_FILE, architectures.ARCHITECTURES[model.config.model_type])
        _describe_model(writer, model)
        _describe_tokenizer(writer, tokenizer, model.get_input_embeddings().num_embeddings)
        for key, text in (texts or {}).items():
            writer.add_string(key, text)
        for name, data, kind in _tensors(model):
            writer.add_tensor(name, data.cpu().contiguous().numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        (draft / MODELFILE).write_text(f"{MODELFILE_MARK}\nFROM ./{GGUF_FILE}\n")
    if any(getattr(part, "scale", None) is not None for part in model.modules() if hasattr(part, "codes")):
        notes.append("The codes are unchanged, and their scales were rounded to half precision.")
    return notes


def _tensors(model: Any) -> Iterator[tuple[str, Tensor, str]]:
    """Each one's name, its bytes or values, and its type."""
    config, name_of = model.config, architectures.tensor_namer(model.config)
    tensors: dict[str, Any] = dict(model.named_parameters())  # a tied head is not among them
    head = model.get_output_embeddings() if shares_codes(model) else None
    tensors |= {
        f"{n}.weight": part.matrix for n, part in model.named_modules() if hasattr(part, "codes") and part is not head
    }
    for name, tensor in tensors.items():
        if (key := name_of(name)) is None:
            raise QuZOError(f"GGUF has no place for {name}. Use --format float for this model.")
        if not isinstance(tensor, Tensor) and tensor.group_size % BLOCK and not tensor.grid.gguf_type:
            tensor = tensor.dequantize()  # its rows are no whole number of blocks
        if isinstance(tensor, Tensor):
            data, kind = _narrowest(tensor.detach().float() + architectures.stored_offset(key, config))
        else:
            data, kind = (blocks := _as_blocks(tensor)).data, blocks.grid.name
        yield key, architectures.reordered(data, key, config, for_file=True), kind
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        yield architectures.ROPE_FACTORS, plain / model.model.rotary_emb.inv_freq.float().cpu(), "F32"


def _as_blocks(codes: Layout) -> Layout:
    if codes.grid.gguf_type:
        return codes
    grid = BLOCK_GRIDS[FOUR_BITS if codes.grid.affine else EIGHT_BITS]
    blocks, repeats = Blocks.empty(grid, codes.shape, None, codes.data.device), codes.group_size // BLOCK
    for rows in codes.tiles():
        scale, shift = codes.scale_and_shift(rows)
        blocks.set_scales(
            rows, scale.repeat_interleave(repeats, 0), None if shift is None else shift.repeat_interleave(repeats, 0)
        )
        blocks.write(rows, codes.read(rows).view(-1, BLOCK))
    return blocks


def _narrowest(values: Tensor) -> tuple[Tensor, str]:
    """A matrix takes two bytes a value where that loses nothing."""
    for dtype, kind in {torch.float16: "F16", torch.bfloat16: "BF16"}.items() if values.ndim == 2 else ():
        if torch.equal(values.to(dtype).float(), values):
            return values.to(dtype).contiguous().view(torch.uint8), kind
    return values, "F32"


def _describe_model(writer: Any, model: Any) -> None:
    import gguf

    config, is_gemma = model.config, model.config.model_type == "gemma3_text"
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    names = architectures.FIELDS | (architectures.GEMMA_FIELDS if is_gemma else {})
    own = {key: getattr(config, name, None) for key, name in names.items()}
    own |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head)
    rope = config.rope_parameters["full_attention"] if is_gemma else config.rope_parameters
    own["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    elif rope["rope_type"] not in ("default", "llama3"):
        raise QuZOError(f"Rotary scaling of the type {rope['rope_type']!r} cannot go to GGUF. Use --format float.")
    if is_gemma:
        own["rope.freq_base_swa"] = float(config.rope_parameters["sliding_attention"]["rope_theta"])
        usual = [
            "sliding_attention" if (index + 1) % 6 else "full_attention" for index in range(config.num_hidden_layers)
        ]
        if config.query_pre_attn_scalar != architectures.gemma_attention_scale(own) or config.layer_types != usual:
            raise QuZOError(
                "llama.cpp would scale or window this Gemma's attention in another way. Use --format float."
            )
    for key, value in own.items():
        if value is not None:
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
            add(f"{writer.arch}.{key}", value)
    record = getattr(model.config, "quantization_config", None)
    kind = "F16" if record is None else EIGHT_BITS if record.weights == "int8" else FOUR_BITS
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _describe_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    """Of the ways in which a file can describe it, the first that gives the tokenizer's own tokens."""
    core, added = json.loads(tokenizer.backend_tokenizer.to_str())["model"], tokenizer.added_tokens_decoder
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    merges = [merge if isinstance(merge, list) else merge.split(" ") for merge in core.get("merges", ())]

    def kind(index: int) -> int:
        if index in added:
            return vocabulary.CONTROL if added[index].special else vocabulary.USER_DEFINED
        is_byte = core.get("byte_fallback") and by_id.get(index, "").startswith("<0x") and len(by_id[index]) == 6
        return vocabulary.BYTE if is_byte else vocabulary.NORMAL if index in by_id else vocabulary.UNUSED

    own: dict[str, Any] = {"tokens": [by_id.get(index, f"[PAD{index}]") for index in range(size)]}
    own |= {
        "token_type": list(map(kind, range(size))),
        "add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
    }
    for key, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        own |= {} if (index := getattr(tokenizer, f"{name}_token_id")) is None else {f"{key}_token_id": index}
    if core.get("byte_fallback"):
        ranks = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        own |= {"model": "llama", "scores": [ranks.get(token, -1e9) for token in own["tokens"]]}
        ways: list[dict[str, Any]] = [{"add_space_prefix": spaced} for spaced in (True, False)]
    else:
        own |= {"model": "gpt2", "merges": [" ".join(pair) for pair in merges]}
        ways = [{"pre": name} for name in ("gpt-2", "smollm", "llama-bpe", "qwen2", "tekken", "gpt-4o")]
    for way in ways if core["type"] == "BPE" else ():
        metadata = {vocabulary.PREFIX + key: value for key, value in (own | way).items()}
        if vocabulary.read_tokenizer(metadata).encode(_SAMPLE) == tokenizer.encode(_SAMPLE):
            break
    else:
        raise QuZOError(
            "GGUF cannot describe this model's tokenizer so that it gives the same tokens. Use --format float."
        )
    for key, value in metadata.items():
        {list: writer.add_array, int: writer.add_uint32, bool: writer.add_bool, str: writer.add_string}[type(value)](
            key, value
        )
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
