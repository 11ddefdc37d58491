"""Q-RGE2 with fewer unknowns and shorter passes: one direction for the batch, in factors of the upper blocks."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from hf_quzo.estimators import selection
from hf_quzo.estimators.base import DENSE_RANK, ESTIMATORS, Loss, Settings, Step, Unsupported
from hf_quzo.estimators.qrge.activation_stats import ActivationStats, InputDirections
from hf_quzo.estimators.qrge.block_cache import FrozenBlockCache
from hf_quzo.estimators.qrge.paper import QRGE2, SlopeState
from hf_quzo.estimators.targets import FloatTarget, PendingTarget, Target
from hf_quzo.modeling.blocks import find_blocks, residual_writers
from hf_quzo.modeling.structure import has_adapter, without_peft

DEPTH = 0.4  # the upper share of the blocks that is tuned


@dataclass
class SubspaceState(SlopeState):
    inputs: dict[str, InputDirections] = field(default_factory=dict)  # of each tuned layer, by name
    shares_lower_pass: bool = False  # whether the frozen blocks run once for all passes


def allows_subspace(settings: Settings) -> bool:
    """Whether the settings leave the choice of layers and factors to the estimator."""
    return settings.pending_rank != 0 and settings.target_modules is None


def empty_stats(model: nn.Module, settings: Settings, by_row: bool) -> ActivationStats | None:
    """For the layers that write to the residual stream in the upper blocks. None if these are not to be tuned."""
    blocks = list(find_blocks(model) or ())
    if not blocks or has_adapter(model) or not allows_subspace(settings):
        return None
    lowest = int(len(blocks) * (1 - DEPTH))
    config = without_peft(model).config
    width = config.get_text_config().hidden_size
    writers = residual_writers(nn.ModuleList(blocks[lowest:]), width, config.is_encoder_decoder)
    layers = {name: layer for name, layer in selection.chosen_layers(model, None).items() if layer in writers}
    if not layers:
        return None
    has_task_head = bool(selection.float_parameters(model))  # which a row's direction does not reach
    return ActivationStats(blocks[:lowest], blocks[lowest:], layers, by_row and not has_task_head)


class SubspaceQRGE2(QRGE2):
    """`QRGE2` on low-rank factors of the layers that write to the residual stream in the upper blocks.

    Each right factor is fixed at the principal components of the layer's inputs on the first batches. Any loss will do.

    Example:
        ```python
        QuZOConfig("out", estimator="qrge2_subspace", max_steps=1000)
        ```
    """

    name = "qrge2_subspace"
    rule_state: SubspaceState
    state_class = SubspaceState
    default_rank = DENSE_RANK
    by_row = False

    def __init__(self) -> None:
        super().__init__(normalized=True)

    def attach(self, model: nn.Module, settings: Settings) -> None:
        """Its targets are `QRGE2`'s, until `adopt` has the directions."""
        super().attach(model, settings)
        stats = empty_stats(model, settings, self.by_row)
        if stats is None:
            raise Unsupported(
                "it needs a stack of quantized blocks, with no adapter, no target_modules and pending_rank above 0"
            )
        self.stats = stats
        self._blocks = stats.lower + stats.upper
        self._floats = [target for target in self.targets if isinstance(target, FloatTarget)]
        self._quantized_count = len(self.targets) - len(self._floats)

    def check(self, loss: Loss, step: Step) -> bool:
        self.stats.observe(loss, step)
        return self.stats.is_complete and self.conclude()

    def conclude(self) -> bool:
        if not self.stats.tokens:
            raise Unsupported("none of the first batches has a token to learn from")
        self.rule_state.inputs = self.stats.input_directions(self.settings.pending_rank or self.default_rank)
        self.rule_state.shares_lower_pass = bool(self.stats.caches_lower)
        return True

    def adopt(self, state: dict[str, Any]) -> None:
        super().adopt(state)
        self.stats.clear()
        layers = [self._layer_target(name, inputs) for name, inputs in self.rule_state.inputs.items()]
        self.targets = [*layers, *self._floats]

    def _layer_target(self, name: str, inputs: InputDirections) -> Target:
        layer: Any = self._model.get_submodule(name)
        target = PendingTarget(name, layer, len(inputs["directions"]), self.settings.seed)
        directions = inputs["directions"].to(target.device).contiguous()
        components = inputs["strongest"].to(directions)
        target.set_subspace(directions, torch.cat([directions, components]))
        target.unit = self._target_unit()
        return target

    def _target_unit(self) -> float:
        """So that fewer layers move the model as far as all of them would."""
        return math.sqrt(self._quantized_count / len(self.rule_state.inputs))

    def measure(self, loss: Loss, step: Step) -> Any:
        return super().measure(partial(self._block_cache().run, loss), step)

    def _block_cache(self) -> FrozenBlockCache:
        """For one batch. The frozen blocks grow in number as layers are rounded in, at the end of a run."""
        if not self.rule_state.shares_lower_pass:
            return FrozenBlockCache([])
        tuned = {target.module for target in self.targets}
        for index, block in enumerate(self._blocks):
            if not tuned.isdisjoint(block.modules()):
                return FrozenBlockCache(self._blocks[:index])
        return FrozenBlockCache(self._blocks[:-1])


ESTIMATORS[SubspaceQRGE2.name] = SubspaceQRGE2
