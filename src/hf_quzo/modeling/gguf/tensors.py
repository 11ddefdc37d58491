"""Puts a GGUF file's tensors into a model as they are stored, and writes the tuned ones back."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile, Stored
from hf_quzo.modeling import plugin
from hf_quzo.modeling.gguf.architectures import ROPE_FACTORS, read_config, reordered, stored_offset, tensor_namer
from hf_quzo.modeling.gguf.vocabulary import PREFIX, end_tokens
from hf_quzo.modeling.recipes import quantize_head, quantized_module
from hf_quzo.modeling.structure import body_of, plain_name, replace_module
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.repositories import GGUF_FILE, MODELFILE, MODELFILE_MARK, PENDING_FILE, outdated_weights
from hf_quzo.storage import refuse_inputs, writing_folder

logger = logging.getLogger(__name__)

_PENDING = ("pending_left", "pending_right")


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
    _restore_pending(model, path.with_name(PENDING_FILE) if path.name == GGUF_FILE else None)
    if frozen := Counter(
        t.type.name for t in file.tensors.values() if len(t.shape) > 1 and t.type.name not in BLOCK_GRIDS
    ):
        counts = ", ".join(f"{count} of {name}" for name, count in frozen.items())
        logger.warning("Some tensors (%s) are held in float, stay frozen and are copied through.", counts)
    model.gguf_source, model.gguf_texts, model.save_pretrained = file, {}, partial(save_gguf, model)
    # Only the tensors are needed from here on, and a vocabulary takes tens of megabytes.
    file.metadata = {key: value for key, value in file.metadata.items() if not key.startswith(PREFIX)}
    if isinstance(device_map, dict) or device_map in ("balanced", "sequential"):
        raise QuZOError("A GGUF model lies on one device. Give that one as device_map.")
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device_map == "auto" else device_map
    model.to(device).to(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype)
    plugin.attach(model, activations)
    return model.eval()


def save_gguf(model: Any, folder: str | Path, texts: Mapping[str, str] | None = None, **_: Any) -> None:
    """The file that the model came from, with the codes as they are now. Pending updates go into a file beside it."""
    source, folder, name_of = model.gguf_source, Path(folder).expanduser(), tensor_namer(model.config)
    refuse_inputs(folder / GGUF_FILE, source.path)
    if model.get_input_embeddings().num_embeddings != source.tensors["token_embd.weight"].shape[0]:
        raise QuZOError("A GGUF file keeps its vocabulary, and this model's was resized. Save it with export_model.")
    layers = {plain_name(name): layer for name, layer in quantized_layers(model).items()}
    by_key = {name_of(f"{name}.weight"): layer for name, layer in layers.items()}

    def codes(key: str) -> np.ndarray | None:
        return reordered(by_key[key].codes.cpu(), key, model.config, for_file=True).numpy() if key in by_key else None

    pending = {f"{name}.{part}": getattr(layer, part) for name, layer in layers.items() for part in _PENDING}
    with writing_folder(folder, partial(outdated_weights, folder)) as draft:
        source.copy_to(draft / GGUF_FILE, codes, model.gguf_texts | dict(texts or {}))
        (draft / MODELFILE).write_text(f"{MODELFILE_MARK}\nFROM ./{GGUF_FILE}\n")
        if pending := {name: factor.cpu() for name, factor in pending.items() if factor is not None}:
            save_file(pending, draft / PENDING_FILE)


def restore_gguf(model: Any, folder: Path) -> None:
    """Load a checkpoint's codes in place, one tensor at a time."""
    saved, name_of = GGUFFile(folder / GGUF_FILE).tensors, tensor_namer(model.config)
    if [(key, t.type, t.shape) for key, t in saved.items()] != [
        (k, t.type, t.shape) for k, t in model.gguf_source.tensors.items()
    ]:
        raise QuZOError(f"{folder} is from another model: its tensors have other types or shapes.")
    for name, layer in quantized_layers(model).items():
        if (key := name_of(f"{name}.weight")) in saved:
            layer.codes.copy_(reordered(torch.from_numpy(saved[key].read()), key, model.config, for_file=False))
            layer.tuned = True
    _restore_pending(model, folder / PENDING_FILE)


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
    if not all(
        part is None or part.isfinite().all() for rows in codes.tiles(2**22) for part in codes.scale_and_shift(rows)
    ):
        raise QuZOError(f"{stored.path} is damaged: {key} has a scale that is no number. Copy or download it again.")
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


def _restore_pending(model: Any, path: Path | None) -> None:
    file = open_weights(path) if path and path.is_file() else None
    saved = set(file.keys() if file else ())
    for name, layer in quantized_layers(model).items():
        for part, key in ((part, f"{name}.{part}") for part in _PENDING):
            setattr(layer, part, file.get_tensor(key).to(layer.codes.device) if file and key in saved else None)
