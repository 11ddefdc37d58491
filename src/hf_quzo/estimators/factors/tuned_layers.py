"""Chooses what is tuned: the upper blocks' linear layers, as pending factors or as LoRA's, and any new task head."""

import re
from typing import Any

from torch import nn

from hf_quzo.estimators import selection
from hf_quzo.estimators.base import Settings, Unsupported
from hf_quzo.estimators.factors.config import ProbeConfig
from hf_quzo.estimators.targets import LoraTarget, PendingTarget, Target
from hf_quzo.modeling.structure import body_of, has_adapter, without_peft

_LORA_MATRIX = re.compile(r"(.*)\.lora_[AB]\.([^.]+)\.weight")


def factor_targets(model: nn.Module, blocks: nn.ModuleList, settings: Settings, config: ProbeConfig) -> list[Target]:
    """Bottom up. Unless `target_modules` says otherwise, every layer in the top `config.depth` of the blocks."""
    in_blocks = set(blocks.modules())
    upper = set(blocks[int(len(blocks) * (1 - config.depth)) :].modules())
    if has_adapter(model):
        adapters = _lora_targets(model, in_blocks)
        return [target for target in adapters if target.module in upper] or adapters
    layers = selection.chosen_layers(model, settings.target_modules)
    if settings.target_modules is None:
        layers = {name: layer for name, layer in layers.items() if layer in upper} or layers
    if not set(layers.values()) <= in_blocks:
        raise Unsupported("some of the layers to tune lie outside the model's main stack of blocks")
    rank = settings.pending_rank or selection.affordable_rank(model, layers.values(), config.rank)
    return [PendingTarget(name, layer, rank, settings.seed) for name, layer in layers.items()]


def head_targets(model: nn.Module) -> list[Target]:
    """The float parameters above the body."""
    parameters = {name: p for name, p in selection.float_parameters(model).items() if not _LORA_MATRIX.fullmatch(name)}
    targets = selection.float_targets(model, parameters)
    inner = without_peft(model)
    vocabulary = inner.get_output_embeddings()
    elsewhere = {*body_of(model).modules(), *(vocabulary.modules() if vocabulary is not None else ())}
    for target in targets:
        if type(target.module) is not nn.Linear or target.module in elsewhere or target.module not in inner.modules():
            raise Unsupported(f"{target.name} is neither a plain LoRA matrix nor part of a linear task head")
    return targets


def _lora_targets(model: nn.Module, in_blocks: set[nn.Module]) -> list[Target]:
    targets: dict[str, Target] = {}
    for name in selection.float_parameters(model):
        if found := _LORA_MATRIX.fullmatch(name):
            path, adapter = found.groups()
            layer: Any = model.get_submodule(path)
            if layer.lora_variant or len(layer.active_adapters) > 1 or layer.lora_B[adapter].weight.ndim != 2:
                raise Unsupported(f"{path} is not one plain LoRA adapter")
            if layer in in_blocks:
                targets[path] = LoraTarget(path, layer, adapter)
    if not targets:
        raise Unsupported("the adapter is not LoRA on the model's blocks")
    return list(targets.values())
