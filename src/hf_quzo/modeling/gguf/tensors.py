"""Puts a GGUF file's tensors into a model as they are stored, and writes the tuned ones back."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile, Stored
from hf_quzo.modeling import plugin
from hf_quzo.modeling.gguf.architectures import ROPE_FACTORS, read_config, reordered, stored_offset, tensor_namer
from hf_quzo.modeling.gguf.source import GGUFSource, restore_pending
from hf_quzo.modeling.gguf.vocabulary import PREFIX, end_tokens
from hf_quzo.modeling.recipes import quantize_head, quantized_module
from hf_quzo.modeling.structure import body_of, replace_module
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.repositories import GGUF_FILE, PENDING_FILE

logger = logging.getLogger(__name__)


def load_gguf(path: Path, activations: str | None, dtype: torch.dtype | str | None, device_map: Any) -> Any:
    file = GGUFFile(path)
    config = read_config(file)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    places = _places(model, file)
    if not any(file.tensors[key].type.name in BLOCK_GRIDS for key in places if key.startswith("blk.")):
        raise QuZOError(
            f"{path} has no layer of a type that can be tuned ({', '.join(BLOCK_GRIDS)}). Make one with llama-quantize."
        )
    # Biases go first, since a quantized layer takes over its float one's.
    for key in sorted(places, key=lambda key: not key.endswith(".bias")):
        _place(model, places[key], key, file.tensors[key])
    _finish(model, file)
    if path.name == GGUF_FILE:
        restore_pending(model, path.with_name(PENDING_FILE))
    if frozen := Counter(
        t.type.name for t in file.tensors.values() if len(t.shape) > 1 and t.type.name not in BLOCK_GRIDS
    ):
        counts = ", ".join(f"{count} of {name}" for name, count in frozen.items())
        logger.warning("Some tensors (%s) are held in float, stay frozen and are copied through.", counts)
    source = GGUFSource(file)
    model.gguf_source, model.gguf_texts = file, source.texts
    # Only the tensors are needed from here on, and a vocabulary takes tens of megabytes.
    file.metadata = {key: value for key, value in file.metadata.items() if not key.startswith(PREFIX)}
    if isinstance(device_map, dict) or device_map in ("balanced", "sequential"):
        raise QuZOError("A GGUF model lies on one device. Give that one as device_map.")
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device_map == "auto" else device_map
    model.to(device).to(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype)
    plugin.attach(model, activations, source)
    return model.eval()


def _places(model: Any, file: GGUFFile) -> dict[str, str]:
    """The name of the parameter that each tensor is."""
    name_of = tensor_namer(model.config)
    places = {str(name_of(name)): name for name, _ in model.named_parameters()}
    if unknown := sorted(file.tensors.keys() - places.keys() - {ROPE_FACTORS}):
        raise QuZOError(
            f"{file.path} has {unknown[0]}, so it is a variant of its architecture that hf_quzo cannot run."
        )
    for key, name in places.items():
        if key not in file.tensors or file.tensors[key].shape != model.get_parameter(name).shape:
            raise QuZOError(f"{file.path} lacks {key} in the shape that its metadata gives. Copy or download it again.")
    return places


def _place(model: Any, name: str, key: str, stored: Stored) -> None:
    owner, _dot, leaf = name.rpartition(".")
    module, grid = model.get_submodule(owner), BLOCK_GRIDS.get(stored.type.name)
    if grid is None or len(stored.shape) != 2:
        values = reordered(_as_float(stored), key, model.config, for_file=False) - stored_offset(key, model.config)
        setattr(module, leaf, nn.Parameter(values))
        return
    data = reordered(torch.from_numpy(stored.read()), key, model.config, for_file=False)
    codes = Blocks(grid, (stored.shape[0], stored.shape[1]), data)
    replace_module(model, owner, quantized_module(module, grid.name, {"weight": codes}))


def _finish(model: Any, file: GGUFFile) -> None:
    """Make what the file does not store: the head of a tied model, and the buffers."""
    body, tied, embedding = body_of(model), model.config.tie_word_embeddings, model.get_input_embeddings()
    if hasattr(embedding, "codes") and (tied or isinstance(model.get_output_embeddings(), QuantLinear)):
        quantize_head(model, tied)
    elif tied:
        model.tie_weights()
    if "embed_scale" in embedding._buffers:
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
    rotary: Any = type(body.rotary_emb)(model.config)
    body.rotary_emb = rotary
    if ROPE_FACTORS in file.tensors:
        rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / _as_float(file.tensors[ROPE_FACTORS])
    model.generation_config.eos_token_id = end_tokens(file.metadata) or None


def _as_float(stored: Stored) -> Tensor:
    import gguf

    try:
        return torch.from_numpy(gguf.dequantize(stored.read(), stored.type).reshape(stored.shape))
    except NotImplementedError:
        raise QuZOError(f"{stored.path} has a tensor of the type {stored.type.name}, which cannot be read.") from None
