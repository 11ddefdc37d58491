"""Puts a probing pass and the step that follows from it behind the `Estimator` interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss, Estimator, Loss, Measured, Step, Unsupported, register
from hf_quzo.estimators.probe import jacobian
from hf_quzo.estimators.probe.calibration import calibrated, one_layer_each
from hf_quzo.estimators.probe.config import PRESETS, TEXT_TOKENS_A_ROW, ProbeConfig
from hf_quzo.estimators.probe.head import head_changes
from hf_quzo.estimators.probe.looks import Looks
from hf_quzo.estimators.probe.measure import Noise, Observation, QuerySample, observe
from hf_quzo.estimators.probe.passes import locate_scored
from hf_quzo.estimators.probe.solving import joined, taught
from hf_quzo.estimators.probe.token_choice import Plan, make_plan
from hf_quzo.estimators.probe.tuned_layers import Queries, head_targets, probed_targets, query_targets
from hf_quzo.estimators.probe.update import Layer, estimate, layer_changes, query_changes, steadied
from hf_quzo.estimators.targets import LowRank, Target
from hf_quzo.modeling.blocks import find_blocks, is_causal, residual_writers
from hf_quzo.modeling.structure import without_peft
from hf_quzo.quant.linear import quantized_layers

SMALLEST_RATE = 0.01
# By which an unperturbed copy may miss its original: in exact arithmetic, and where activations are rounded.
EXACT_MISMATCH, ROUNDED_MISMATCH = 1e-3, 0.15


@register
class Probe(Estimator):
    """Estimates the gradient at each tuned layer's output from perturbed copies of the scored tokens.

    Args:
        config: The settings. Unset, the model and the first batch choose among `ProbeConfig`'s presets.

    Example:
        >>> estimator = Probe(ProbeConfig(copies=32))  # for QuZOConfig(estimator=estimator)
    """

    learning_rate = 2.0
    settling = 0.5
    _given: ProbeConfig | None = None

    def __init__(self, config: ProbeConfig | None = None) -> None:
        self._given = config

    def find_targets(self, model: nn.Module) -> list[Target]:
        if (blocks := find_blocks(model)) is None:
            raise Unsupported("the model is not a transformers model with one stack of blocks")
        inner: Any = without_peft(model)
        self.blocks, self._half_precision = blocks, inner.dtype.itemsize < 4
        self._writers = residual_writers(
            blocks, inner.config.get_text_config().hidden_size, inner.config.is_encoder_decoder
        )
        in_order = [module for module in blocks[-1].modules() if module in self._writers]
        self._last = [module for module in in_order if in_order[-1] in module.modules()]  # with any adapter around it
        # Found now for each preset, because trainable parameters cannot be told apart while a loss is measured.
        self._layers_in = {
            name: probed_targets(model, blocks, self._writers, self.settings, self._given or PRESETS[name])
            for name in (("labels", "text") if is_causal(blocks, inner.config) else ("encoder",))
        }
        self._queries_in = {
            name: query_targets(model, blocks, layers, self.settings, self._given or PRESETS[name])
            for name, layers in self._layers_in.items()
            if all(target.module in self._writers for target in layers)
        }
        self._heads = head_targets(model)
        return self._enter_preset()

    def adopt(self, state: dict[str, Any]) -> None:
        self.state = state
        self.targets = self._enter_preset()

    def _enter_preset(self) -> list[Target]:
        """The one that the state names, or else the model's first. Returns its targets."""
        name = self.state.get("regime", next(iter(self._layers_in)))
        self.config = self.regime = config = (self._given or PRESETS[name]).for_rows(self.settings.train_rows)
        usual_epsilon = config.half_precision_epsilon if self._half_precision else config.epsilon
        self.epsilon = self.settings.perturbation_scale or usual_epsilon
        writers = [target.name for target in self._layers_in[name] if target.module in self._writers]
        self._noise_of = {name: f"segment {i * config.noise_groups // len(writers)}" for i, name in enumerate(writers)}
        self._probed, self._all_queries = self._layers_in[name], self._queries_in.get(name, [])
        self._has_jacobians = len(writers) == len(self._probed)
        before = {queries.writer: [queries.target] for queries in self._all_queries}
        return [target for layer in self._probed for target in (*before.get(layer, ()), layer)] + self._heads

    @property
    def layers(self) -> list[Target]:
        """Those that copies are perturbed at. A layer leaves `targets` once it has been rounded in."""
        return [target for target in self.targets if target in self._probed]

    @property
    def query_layers(self) -> list[Target]:
        return [queries.target for queries in self._queries]

    @property
    def _queries(self) -> list[Queries]:
        return [queries for queries in self._all_queries if queries.target in self.targets]

    @property
    def copies(self) -> int:
        is_known = jacobian.is_known(self.state, self.config) and self._has_jacobians
        fewest = min(self.config.copies, self.config.late_copies)
        return self.settings.num_perturbations or (fewest if is_known else self.config.copies)

    def check_learning_rate(self, learning_rate: float) -> None:
        if 0 < learning_rate < SMALLEST_RATE:
            raise QuZOError(
                f"learning_rate={learning_rate:g} would learn nothing: the probe estimator's rate is near 1, and is "
                "not on Adam's scale. Leave learning_rate unset."
            )

    def check(self, loss: Loss, step: Step) -> bool:
        """Chooses the preset, sees that an unperturbed copy matches its original, and calibrates the layers."""
        if not (scored := locate_scored(self.blocks, loss)).any():
            return False
        is_text = (isinstance(loss, BatchLoss) and loss.is_text) or scored.sum() >= TEXT_TOKENS_A_ROW * len(scored)
        if "gains" not in self.state and is_text and "text" in self._layers_in and self._has_jacobians:
            self.adopt({"regime": "text"})
        plan = make_plan(scored, replace(step, num_shards=1), len(self.layers), self.config)
        plan = replace(plan, owners=plan.owners[: self.config.calibration_tokens], anchors=0)
        signs = {
            target.name: step.stream("check", index, device=target.device).signs((len(plan.owners), _width(target)))
            for index, target in enumerate(self.layers)
        }
        seen = self._observe(loss, plan, partial(one_layer_each, list(signs.values()), self.epsilon))
        if not seen.responses.isfinite().all():
            return False
        rounds = self._half_precision or any(part.rounds_activations for part in quantized_layers(self.blocks).values())
        if not seen.mismatch < (ROUNDED_MISMATCH if rounds else EXACT_MISMATCH):
            raise Unsupported(f"an unperturbed probe misses its token's output by {seen.mismatch:.1%}")
        if "gains" not in self.state:
            self.state.update(calibrated(seen, signs, self._noise_of, self.config))
        return True

    def measure(self, loss: Loss, step: Step) -> Measured:
        if not (scored := locate_scored(self.blocks, loss)).any():
            with torch.no_grad():
                return Measured(loss().float())
        layers, plan = self.layers, make_plan(scored, step, self.copies, self.config)
        gains = [self.state.get("gains", {}).get(target.name, 1.0) for target in layers]

        def noise(index: int, sources: slice) -> Tensor:
            signs = self.signs(layers[index], step, len(plan.owners) * plan.copies)
            return signs.view(len(plan.owners), plan.copies, -1)[sources] * (self.epsilon * gains[index])

        candidates = self.config.candidate_keys
        looks = [Looks(own.attention, own.target.module, own.writer.module, candidates) for own in self._queries]
        seen = self._observe(loss, plan, noise, looks)
        sizes = torch.tensor([size * gain for size, gain in zip(seen.sizes.tolist(), gains, strict=True)])
        return replace(seen, sizes=sizes, shard=step.shard, queries=list(self._try_looks(looks, seen, plan.tries)))

    def _try_looks(self, looks: list[Looks], seen: Observation, tries: int) -> Iterator[QuerySample]:
        """What a head would write is judged by the remembered estimate at its block's writer."""
        tokens = taught(seen.gradients)
        gradients = seen.gradients[tokens] * self.config.kept_share(seen.passed[tokens, None])
        for queries, own in zip(self._queries, looks, strict=True):
            name, device = queries.writer.name, queries.target.device
            wanted = gradients * self.state.get("direct", {}).get(name, 0.0)
            if (known := self.state.get("jacobians", {}).get(self._noise_of[name])) is not None:
                wanted.addmm_(gradients, known.to(wanted.device).T)
            found = torch.zeros_like(own.projected, dtype=torch.bfloat16)
            found[tokens] = own.query_gradients(tokens.to(device), wanted.to(device), tries).bfloat16()
            yield QuerySample(own.inputs, found, float(own.queries_size))

    def _observe(self, loss: Loss, plan: Plan, noise: Noise, looks: Sequence[Looks] = ()) -> Observation:
        layers, heads = [target.module for target in self.layers], list(self._head_layers())
        push = self.epsilon if self.config.resisted_below else None
        seen = observe(loss, self.blocks, layers, heads, plan, noise, looks, push)
        seen.responses.div_(self.epsilon)
        return seen

    def signs(self, target: Target, step: Step, count: int) -> Tensor:
        """ξ for each of a shard's copies. Random signs are exact on any grid, so Q-RGE2's two roundings coincide."""
        stream = step.stream("signs", step.shard, self._noise_of.get(target.name, target.name), device=target.device)
        return stream.signs((count, _width(target)))

    def updates(
        self, measurements: list[Measured], step: Step, learning_rate: float
    ) -> Iterator[tuple[Target, LowRank]]:
        parts = [part for part in measurements if isinstance(part, Observation)]
        if not any(part.gradients.any() for part in parts):
            return
        loss = abs(sum(float(part.loss) for part in measurements))
        config, decrease = steadied(parts, loss, self.config), learning_rate * loss
        if layers := self._described_layers(parts):
            signs = partial(self._all_signs, parts, step)
            self._learn_jacobians(layers, parts, signs)
            found = estimate(parts, layers, decrease, learning_rate, config)
            yield from layer_changes(layers, parts, found, signs, config)
            yield from query_changes(self.query_layers, parts, found, decrease, learning_rate, config)
        heads = list(self._head_layers().values())
        for index, targets in enumerate(heads):
            samples, last = [part.heads[index] for part in parts], targets is heads[-1]
            yield from head_changes(targets, samples, last, decrease, learning_rate, self.state, config)

    def _described_layers(self, parts: list[Observation]) -> list[Layer]:
        sizes, paths = torch.stack([part.sizes for part in parts]).mean(0).tolist(), self.state.get("direct", {})
        return [
            Layer(t, self._noise_of.get(t.name, t.name), size, paths.get(t.name, 0.0), is_last=t.module in self._last)
            for t, size in zip(self.layers, sizes, strict=True)
        ]

    def _learn_jacobians(
        self, layers: list[Layer], parts: list[Observation], signs: Callable[[Target], Tensor]
    ) -> None:
        """And give each layer that writes to the residual stream that of its stretch."""
        device, stretches = layers[-1].target.device, dict[str, jacobian.Stretch]()
        writers = [layer for layer in layers if layer.target.name in self._noise_of and layer.size]
        for name in dict.fromkeys(layer.noise for layer in writers):
            own = [layer for layer in writers if layer.noise == name]
            size, direct = sum(layer.size for layer in own), sum(layer.size * layer.path for layer in own)
            stretches[name] = jacobian.Stretch(signs(own[0].target).to(device), size, direct)
        if stretches:
            jacobian.learn(self.state, joined([part.responses for part in parts], device), stretches, self.config)
        for layer in writers:
            layer.jacobian = self.state["jacobians"][layer.noise]

    def _all_signs(self, parts: list[Observation], step: Step, target: Target) -> Tensor:
        shards = ((replace(step, shard=part.shard), part.responses[..., 0].numel()) for part in parts)
        return torch.cat([self.signs(target, shard, count) for shard, count in shards]).float()

    def _head_layers(self) -> dict[nn.Module, list[Target]]:
        modules = dict.fromkeys(target.module for target in self._heads)
        return {module: [target for target in self._heads if target.module is module] for module in modules}


def _width(target: Target) -> int:
    return target.module.out_features  # type: ignore[return-value]
