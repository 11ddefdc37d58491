"""Puts a probing pass and the step that follows from it behind the `Estimator` interface."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import Estimator, Loss, Measurement, Step, Unsupported
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.blocks import find_blocks, locate_scored
from hf_quzo.estimators.probe.estimates import estimate, joined
from hf_quzo.estimators.probe.head import head_changes
from hf_quzo.estimators.probe.layers import head_targets, probed_targets, residual_writers
from hf_quzo.estimators.probe.observation import Observation, observe
from hf_quzo.estimators.probe.plan import make_plan
from hf_quzo.estimators.probe.regimes import REGIMES, TEXT_TOKENS_A_ROW
from hf_quzo.estimators.targets import LowRank, Target
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.quant.structure import without_peft

SMALLEST_RATE = 0.01
SEGMENTS = 2  # the writers of each stretch of blocks share their perturbation
CENTRING = 0.7
CALIBRATED_TOKENS = 4
LARGEST_GAIN = 2.0
WEAKEST_DIRECT_PATH = 0.3


class Probe(Estimator):
    """ΔW = −gᵀV for each tuned layer: g estimates the gradient at its output, and V comes from a ridge solve.

    g is the sum of three estimates, from unbiased and noisy to exact and partial: along a token's own copies, along
    all the batch's copies, and along the residual stream alone. docs/method.md has the equations.
    """

    learning_rate = 2.0
    settling = 0.5

    def find_targets(self, model: nn.Module) -> list[Target]:
        self.blocks = find_blocks(model)
        inner: Any = without_peft(model)
        causal = any(getattr(module, "is_causal", False) is True for module in self.blocks[0].modules())
        self._writers = residual_writers(self.blocks, inner.config.get_text_config().hidden_size)
        # Found now for each regime, because trainable parameters cannot be told apart while a loss is measured.
        self._layers_in = {
            name: probed_targets(model, self.blocks, self._writers, self.settings, REGIMES[name].depth)
            for name in (("labels", "text") if causal else ("encoder",))
        }
        self._heads = head_targets(model)
        half_precision = inner.dtype.itemsize < 4
        self.epsilon = self.settings.perturbation_scale or (0.03 if half_precision else 0.01)
        self.copies = self.settings.num_perturbations or 16
        self._exact = not half_precision
        return self._enter_regime()

    def adopt(self, state: dict[str, Any]) -> None:
        earlier, self.state = self.state.get("regime"), state
        if state.get("regime") != earlier:
            self.targets = self._enter_regime()

    def _enter_regime(self) -> list[Target]:
        """The one that the state names, or else the model's first. Returns its targets."""
        name = self.state.get("regime", next(iter(self._layers_in)))
        self.regime, layers = REGIMES[name].for_rows(self.settings.train_rows), self._layers_in[name]
        sharing = [target.name for target in layers if target.module in self._writers]
        self._noise_of = {name: f"segment {index * SEGMENTS // len(sharing)}" for index, name in enumerate(sharing)}
        return layers + self._heads

    @property
    def layers(self) -> list[Target]:
        return [target for target in self.targets if target not in self._heads]

    def check_learning_rate(self, learning_rate: float) -> None:
        if 0 < learning_rate < SMALLEST_RATE:
            raise QuZOError(
                f"learning_rate={learning_rate:g} would learn nothing: the probe estimator's rate is near 1, and is "
                "not on Adam's scale. Leave learning_rate unset."
            )

    def check(self, loss: Loss, step: Step) -> bool:
        """One pass in which each copy is perturbed at one layer, which also shows how much each layer matters."""
        drawn = dict[int, Tensor]()

        def noise(index: int, sources: slice) -> Tensor:
            target = layers[index]
            shape = (len(plan.sources), target.module.out_features)
            drawn[index] = step.stream("check", index, device=target.device).signs(shape)  # type: ignore[arg-type]
            signs = drawn[index][sources]
            values = torch.zeros(len(signs), len(layers), signs.shape[1], device=target.device)
            values[:, index] = signs * self.epsilon
            return values

        try:
            if not (scored := locate_scored(self.blocks, loss)).any():
                return False
            is_text = "text" in self._layers_in and scored.sum() >= TEXT_TOKENS_A_ROW * len(scored)
            if is_text and "gains" not in self.state:
                self.adopt({"regime": "text"})
            layers = self.layers
            plan = make_plan(scored, replace(step, shares=1), len(layers), self.regime)
            plan = replace(plan, sources=plan.sources[:CALIBRATED_TOKENS], spared=0)
            seen = observe(loss, self.blocks, [t.module for t in layers], list(self._head_layers()), plan, noise)
        except (QuZOError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # a fault that is not of our making shows again under any other estimator
            raise Unsupported(f"probing raised {type(error).__name__}: {error}") from error
        if not seen.responses.isfinite().all():
            return False
        exact = self._exact and not any(layer.rounds_activations for layer in quantized_layers(self.blocks).values())
        if not seen.mismatch < (1e-3 if exact else 0.15):
            raise Unsupported(f"an unperturbed probe misses its token's output by {seen.mismatch:.1%}")
        if "gains" not in self.state:
            self._calibrate(seen, drawn)
        return True

    def _calibrate(self, seen: Observation, drawn: dict[int, Tensor]) -> None:
        """Left equal, the perturbation of one sensitive layer would drown all the others."""
        responses = (seen.responses / self.epsilon).cpu()
        sensitivity = responses.square().sum(2).mean(0).sqrt() + solving.TINY
        gains = (sensitivity.median() / sensitivity).clamp(max=LARGEST_GAIN)
        self.state["gains"] = {target.name: float(gain) for target, gain in zip(self.layers, gains, strict=True)}
        self.state["direct"] = {}
        for index, target in enumerate(self.layers):
            if target.name in self._noise_of and (size := float(seen.sizes[index])):
                passed_on = float((responses[:, index] * drawn[index].cpu()).mean()) / size
                self.state["direct"][target.name] = passed_on if passed_on > WEAKEST_DIRECT_PATH else 0.0

    def measure(self, loss: Loss, step: Step) -> Measurement:
        if not (scored := locate_scored(self.blocks, loss)).any():
            with torch.no_grad():
                return {"loss": loss().float()}
        layers, plan = self.layers, make_plan(scored, step, self.copies, self.regime)
        gains = [self.state.get("gains", {}).get(target.name, 1.0) for target in layers]

        def noise(index: int, sources: slice) -> Tensor:
            signs = self.signs(layers[index], step, len(plan.sources) * plan.copies)
            return signs.view(len(plan.sources), plan.copies, -1)[sources] * (self.epsilon * gains[index])

        seen = observe(loss, self.blocks, [target.module for target in layers], list(self._head_layers()), plan, noise)
        return {
            "loss": seen.loss,
            "gradients": seen.gradient[plan.learnt.to(seen.gradient.device)].float(),
            "energy": torch.linalg.vector_norm(seen.gradient, dtype=torch.float32).square(),
            "responses": seen.responses.div_(self.epsilon),
            "sizes": torch.tensor([float(seen.sizes[index]) * gain for index, gain in enumerate(gains)]),
            "share": torch.tensor(step.share),
            **{f"inputs {index}": sample for index, sample in seen.inputs.items()},
            **{f"head inputs {index}": inputs for index, (inputs, _) in enumerate(seen.heads)},
            **{f"head gradients {index}": gradients for index, (_, gradients) in enumerate(seen.heads)},
        }

    def signs(self, target: Target, step: Step, count: int) -> Tensor:
        """ξ for each of a share's copies. Random signs are exact on any grid, so Q-RGE2's two roundings coincide."""
        stream = step.stream("signs", step.share, self._noise_of.get(target.name, target.name), device=target.device)
        return stream.signs((count, target.module.out_features))  # type: ignore[arg-type]

    def updates(
        self, measurements: list[Measurement], step: Step, learning_rate: float
    ) -> Iterator[tuple[Target, LowRank]]:
        parts = [part for part in measurements if "gradients" in part]
        if not parts or not any(part["gradients"].any() for part in parts):
            return
        fall = learning_rate * abs(sum(float(part["loss"]) for part in measurements))
        if self.layers:
            yield from self._layer_changes(parts, step, learning_rate, fall)
        heads = list(self._head_layers().values())
        for index, targets in enumerate(heads):
            inputs = joined(parts, f"head inputs {index}", targets[0].device)
            gradients = joined(parts, f"head gradients {index}", targets[0].device)
            if len(inputs):
                last = targets is heads[-1]
                yield from head_changes(targets, inputs, gradients, last, fall, learning_rate, self.state)

    def _layer_changes(
        self, parts: list[Measurement], step: Step, rate: float, fall: float
    ) -> Iterator[tuple[Target, LowRank]]:
        layers, sizes = self.layers, torch.stack([part["sizes"] for part in parts]).mean(0).tolist()
        direct = [size * self.state.get("direct", {}).get(t.name, 0.0) for t, size in zip(layers, sizes, strict=True)]
        found = estimate(parts, direct, fall, rate, self.regime, layers[-1].device)
        tokens = len(found.mixing)
        damping = self.regime.ridge_damping(tokens, found.directions)
        noise, mixed = None, torch.empty(0)
        for index, target in enumerate(layers):
            if noise != (noise := self._noise_of.get(target.name, target.name)):
                mixed = found.mixing.to(target.device) @ self._all_signs(target, parts, step)
            change = mixed.to(target.device)
            change = change + direct[index] * found.along_stream.to(target.device) if direct[index] else change
            if f"inputs {index}" in parts[0]:  # otherwise it has the same inputs as the layer before
                solved = solving.ridge(_inputs(parts, index, target.device), tokens, damping, CENTRING)
            yield target, LowRank(-sizes[index] * change.T, *solved)

    def _all_signs(self, target: Target, parts: list[Measurement], step: Step) -> Tensor:
        shares = ((replace(step, share=int(part["share"])), part["responses"][..., 0].numel()) for part in parts)
        return torch.cat([self.signs(target, share, count) for share, count in shares]).float()

    def _head_layers(self) -> dict[nn.Module, list[Target]]:
        modules = dict.fromkeys(target.module for target in self._heads)
        return {module: [target for target in self._heads if target.module is module] for module in modules}


def _inputs(parts: list[Measurement], layer: int, device: torch.device) -> Tensor:
    """Every share's learnt tokens, and then every share's spared ones."""
    halves = [part[f"inputs {layer}"].to(device).tensor_split([len(part["gradients"])]) for part in parts]
    return torch.cat([learnt for learnt, _ in halves] + [spared for _, spared in halves]).float()
