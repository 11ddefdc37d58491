"""Chooses what `probe` tunes: linear layers in the upper blocks, as codes or as LoRA factors, and any new head."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_quzo.estimators import selection
from hf_quzo.estimators.base import Settings, Unsupported
from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.targets import LoraTarget, Target
from hf_quzo.modeling.blocks import shareable_attention
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, ENCODER_FAMILIES
from hf_quzo.modeling.structure import body_of, has_adapter, plain_name, without_peft

# A key acts almost wholly through other tokens, which copies cannot show.
_KEYS = (".k_proj", ".key", ".k_lin")
_QUERIES = (".q_proj", ".query", ".qkv_proj", ".c_attn")
_ATTENTION_WRITERS = (".o_proj", ".attn.c_proj", ".attention.output.dense")
_LORA_MATRIX = re.compile(r"(.*)\.lora_[AB]\.([^.]+)\.weight")


@dataclass
class Queries:
    """A layer that makes an attention's queries, and the probed layer that takes that attention's output."""

    target: Target
    attention: nn.Module
    writer: Target


def probed_targets(
    model: nn.Module, blocks: nn.ModuleList, writers: set[nn.Module], settings: Settings, config: ProbeConfig
) -> list[Target]:
    """Bottom up. Unless `target_modules` says otherwise, the writers in the top `config.depth` of the blocks."""
    in_blocks, upper = set(blocks.modules()), set(blocks[int(len(blocks) * (1 - config.depth)) :].modules())

    def usual(layers: dict[str, Any]) -> dict[str, Any]:
        high = {name: layer for name, layer in layers.items() if layer in upper and not name.endswith(_KEYS)} or layers
        return {name: layer for name, layer in high.items() if layer in writers} or high

    if has_adapter(model):
        adapters = _lora_targets(model, in_blocks)
        if writers.isdisjoint(target.module for target in adapters.values()):
            paths = (plain_name(name) for name, layer in blocks.named_modules() if layer in writers)
            names = sorted({path.rpartition(".")[2] for path in paths})
            warnings.warn(
                "probe learns much faster on the layers that write to the residual stream, and this adapter has none "
                f"of them. Use LoraConfig(target_modules={names}), or target_modules='all-linear'.",
                stacklevel=1,
            )
        return [adapters[name] for name in usual({name: target.module for name, target in adapters.items()})]
    layers = selection.chosen_layers(model, settings.target_modules)
    layers = usual(layers) if settings.target_modules is None else layers
    if not set(layers.values()) <= in_blocks:
        raise Unsupported("some of the layers to tune lie outside the model's main stack of blocks")
    return selection.layer_targets(model, layers, settings.pending_rank, settings.seed, config.pending_rank)


def query_targets(
    model: nn.Module, blocks: nn.ModuleList, probed: list[Target], settings: Settings, config: ProbeConfig
) -> list[Queries]:
    """Those of each attention whose writer is probed, unless `target_modules` has chosen the layers.

    Families differ in how they lay out, rotate and gate their queries, so only the known ones have them tuned.
    """
    is_known = without_peft(model).config.model_type in (*CAUSAL_FAMILIES, *ENCODER_FAMILIES)
    if not is_known or not config.query_weight or settings.target_modules is not None:
        return []
    layers: dict[str, Any] = selection.chosen_layers(model, None)
    adapters = _lora_targets(model, set(blocks.modules())) if has_adapter(model) else None
    layers = layers if adapters is None else {name: target.module for name, target in adapters.items()}
    names = {layer: name for name, layer in layers.items() if name.endswith(_QUERIES)}
    found = dict[str, tuple[nn.Module, Target]]()
    for block in blocks:
        modules = set(block.modules())
        writers = [t for t in probed if t.module in modules and t.name.endswith(_ATTENTION_WRITERS)]
        for attention in shareable_attention(block)[: len(writers) == 1]:
            found |= {names[layer]: (attention, writers[0]) for layer in attention.children() if layer in names}
    if adapters is not None:
        return [Queries(adapters[name], *found[name]) for name in found]
    chosen = {name: layers[name] for name in found} | {target.name: layers[target.name] for target in probed}
    targets = selection.layer_targets(model, chosen, settings.pending_rank, settings.seed, config.pending_rank)
    return [Queries(target, *found[target.name]) for target in targets[: len(found)]]


def head_targets(model: nn.Module) -> list[Target]:
    """The float parameters above the body, which get exact gradients."""
    parameters = {name: p for name, p in selection.float_parameters(model).items() if not _LORA_MATRIX.fullmatch(name)}
    targets, inner = selection.float_targets(model, parameters), without_peft(model)
    vocabulary = inner.get_output_embeddings()
    elsewhere = {*body_of(model).modules(), *(vocabulary.modules() if vocabulary is not None else ())}
    for target in targets:
        if type(target.module) is not nn.Linear or target.module in elsewhere or target.module not in inner.modules():
            raise Unsupported(f"{target.name} is neither a plain LoRA matrix nor part of a linear task head")
    return targets


def _lora_targets(model: nn.Module, in_blocks: set[nn.Module]) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    for name in selection.float_parameters(model):
        if found := _LORA_MATRIX.fullmatch(name):
            layer: Any = model.get_submodule(found[1])
            if layer.lora_variant or len(layer.active_adapters) > 1 or layer.lora_B[found[2]].weight.ndim != 2:
                raise Unsupported(f"{found[1]} is not one plain LoRA adapter")
            if layer in in_blocks:
                targets[found[1]] = LoraTarget(found[1], layer, found[2])
    if not targets:
        raise Unsupported("the adapter is not LoRA on the model's blocks")
    return targets
