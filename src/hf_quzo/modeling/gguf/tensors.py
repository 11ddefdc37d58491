"""Puts a GGUF file's tensors into a model as they are stored."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile, MappedFiles
from hf_quzo.modeling.gguf.skeleton import Skeleton
from hf_quzo.modeling.gguf.source import GGUFSource, restore_pending
from hf_quzo.modeling.gguf.values import read_blocks, read_floats
from hf_quzo.modeling.gguf.vocabulary import Vocabulary
from hf_quzo.modeling.recipes import quantize_head
from hf_quzo.modeling.structure import body_of, replace_module
from hf_quzo.ollama_store import OllamaModel
from hf_quzo.quant.frozen import ClampedExperts, FrozenLinear, QuantEmbedding, QuantExperts, QuantTable
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.repositories import GGUF_FILE, PENDING_FILE

logger = logging.getLogger(__name__)


def load_gguf(
    path: Path, ollama: OllamaModel | None, dtype: torch.dtype | str | None, device_map: Any
) -> tuple[Any, GGUFSource]:
    if isinstance(device_map, dict) or device_map in ("balanced", "sequential"):
        raise QuZOError("A GGUF model lies on one device. Give that one as device_map.")
    file = GGUFFile(path)
    skeleton = Skeleton(file)
    model = skeleton.model
    _check_tunable(skeleton)
    vocabulary = Vocabulary(skeleton.metadata.all, model.config.vocab_size)
    files = MappedFiles()
    # Biases go first, since a quantized layer takes over its float one's.
    for key in sorted(skeleton.places, key=lambda key: not key.endswith(".bias")):
        _place(skeleton, files, key)
    for name, keys in skeleton.experts.items():
        _place_experts(skeleton, files, name, keys)
    _finish(skeleton)
    model.to(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype)
    body: Any = body_of(model)
    body.rotary_emb = type(body.rotary_emb)(model.config)  # only now, so that its frequencies stay float32
    model.generation_config.eos_token_id = vocabulary.stops() or None
    if path.name == GGUF_FILE:
        restore_pending(model, path.with_name(PENDING_FILE))
    if device_map == "auto":
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device_map)
    return model.eval(), GGUFSource.of(file, skeleton.map, vocabulary, ollama)


def _check_tunable(skeleton: Skeleton) -> None:
    share = skeleton.tunable_share()
    frozen = ", ".join(sorted(skeleton.layer_types().keys() - BLOCK_GRIDS.keys()))
    if not share:
        raise QuZOError(
            f"{skeleton.metadata.path} has layers of {frozen}, and none of a type that can be tuned "
            f"({', '.join(BLOCK_GRIDS)}). Make one with llama-quantize."
        )
    if share < 0.99:
        logger.warning("%.0f%% of the layers' weights (%s) cannot be tuned in place.", 100 * (1 - share), frozen)


def _place(skeleton: Skeleton, files: MappedFiles, key: str) -> None:
    owner, _, leaf = skeleton.places[key].rpartition(".")
    module = skeleton.model.get_submodule(owner)
    stored = skeleton.tensors[key]
    is_matrix = isinstance(module, nn.Linear | nn.Embedding) and leaf == "weight" and len(stored.shape) == 2
    if not is_matrix or stored.type.name == "F32":
        empty = getattr(module, leaf)
        values = skeleton.map.values_for_model(key, read_floats(stored)).view(empty.shape)
        setattr(module, leaf, nn.Parameter(values) if isinstance(empty, nn.Parameter) else values)
        return
    codes = read_blocks(stored, skeleton.map.row_order(key, stored.shape[0]), files)
    layer: nn.Module
    if isinstance(module, nn.Embedding):
        layer = QuantEmbedding(codes, module)
    elif stored.type.name in BLOCK_GRIDS or key == "output.weight":
        layer = QuantLinear(codes, module.bias)
    else:
        layer = FrozenLinear(codes, module)
    replace_module(skeleton.model, owner, layer)


def _place_experts(skeleton: Skeleton, files: MappedFiles, name: str, keys: dict[str, str]) -> None:
    def table(part: str) -> QuantTable:
        return QuantTable(read_blocks(skeleton.tensors[keys[f"{part}_exps.weight"]], None, files), torch.float32)

    old = skeleton.model.get_submodule(name)
    experts: QuantExperts
    if "down_exps.bias" in keys:
        biases = [read_floats(skeleton.tensors[keys[f"{part}_exps.bias"]]) for part in ("gate", "up", "down")]
        experts = ClampedExperts(table("gate"), table("up"), table("down"), biases)
    elif "gate_up_exps.weight" in keys:
        experts = QuantExperts(table("gate_up"), table("down"), len(old.down_proj), old.act_fn)
    else:
        experts = QuantExperts(table("gate"), table("down"), len(old.down_proj), old.act_fn, table("up"))
    replace_module(skeleton.model, name, experts)


def _finish(skeleton: Skeleton) -> None:
    """Make what the file does not store: the head of a tied model, and the buffers."""
    model = skeleton.model
    is_tied = model.config.tie_word_embeddings
    has_codes = isinstance(model.get_input_embeddings(), QuantEmbedding)
    if has_codes and (is_tied or isinstance(model.get_output_embeddings(), QuantLinear)):
        quantize_head(model, is_tied)
    elif is_tied:
        model.tie_weights()
    heads = skeleton.map.value_head_order()
    for name, module in model.named_modules():
        if "embed_scale" in module._buffers:
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        if "layer_scalar" in module._buffers and module.layer_scalar.is_meta:
            module.layer_scalar = torch.ones(1)
        if heads is not None and name.endswith("linear_attn.norm"):
            module.register_forward_hook(partial(_in_the_files_order, heads.argsort()))


def _in_the_files_order(order: Tensor, _module: nn.Module, _inputs: Any, heads: Tensor) -> Tensor:
    """The next layer's columns cannot be reordered, since a block spans several heads. So its inputs are."""
    return heads.unflatten(0, (-1, len(order)))[:, order.to(heads.device)].flatten(0, 1)
