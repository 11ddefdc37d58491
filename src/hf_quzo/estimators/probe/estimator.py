"""Puts a probing pass and the step that follows from it behind the `Estimator` interface."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import Estimator, Loss, Measurement, Step, Unsupported
from hf_quzo.estimators.probe import solving
from hf_quzo.estimators.probe.blocks import find_blocks, locate_scored
from hf_quzo.estimators.probe.head import head_changes
from hf_quzo.estimators.probe.layers import head_targets, probed_targets, residual_writers
from hf_quzo.estimators.probe.observation import Observation, observe
from hf_quzo.estimators.probe.plan import make_plan
from hf_quzo.estimators.targets import LowRank, Target
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.quant.structure import without_peft

SMALLEST_RATE = 0.01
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
    segments = 2  # the writers of each stretch of blocks share their perturbation
    own_share, pooled_share, direct_share = 1.5, 0.3, 0.2
    centring = 0.7

    def find_targets(self, model: nn.Module) -> list[Target]:
        self.blocks = find_blocks(model)
        inner: Any = without_peft(model)
        causal = any(getattr(module, "is_causal", False) is True for module in self.blocks[0].modules())
        writers = residual_writers(self.blocks, inner.config.get_text_config().hidden_size)
        # In an encoder a change reaches the scored token through all the others too, which copies cannot show.
        depth, self.longest_step, self.damping = (0.5, 0.06, 0.25) if causal else (0.75, 0.025, 0.1)
        layers = probed_targets(model, self.blocks, writers, self.settings, depth)
        self._heads = head_targets(model)
        sharing = [target.name for target in layers if target.module in writers]
        self._noise_of = {
            name: f"segment {index * self.segments // len(sharing)}" for index, name in enumerate(sharing)
        }
        half_precision = inner.dtype.itemsize < 4
        self.epsilon = self.settings.perturbation_scale or (0.03 if half_precision else 0.01)
        self.copies = self.settings.num_perturbations or 16
        self._exact = not half_precision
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
        layers, drawn = self.layers, dict[int, Tensor]()

        def noise(index: int, shape: torch.Size, device: torch.device) -> Tensor:
            drawn[index] = step.stream("check", index, device=device).signs((shape[0], shape[2]))
            values = torch.zeros(shape, device=device)
            values[:, index] = drawn[index] * self.epsilon
            return values

        try:
            if not (scored := locate_scored(self.blocks, loss)).any():
                return False
            plan = make_plan(scored, replace(step, shares=1), len(layers))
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
        layers, plan = self.layers, make_plan(scored, step, self.copies)
        gains = [self.state.get("gains", {}).get(target.name, 1.0) for target in layers]

        def noise(index: int, shape: torch.Size, device: torch.device) -> Tensor:
            return self.signs(layers[index], step, shape[0] * shape[1]).view(shape) * (self.epsilon * gains[index])

        seen = observe(loss, self.blocks, [target.module for target in layers], list(self._head_layers()), plan, noise)
        return {
            "loss": seen.loss,
            "gradients": seen.gradient[plan.learnt.to(seen.gradient.device)].float(),
            "energy": torch.linalg.vector_norm(seen.gradient, dtype=torch.float32).square(),
            "responses": seen.responses / self.epsilon,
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
        yield from self._layer_changes(parts, step, learning_rate, fall)
        heads = list(self._head_layers().values())
        for index, targets in enumerate(heads):
            inputs, gradients = (
                _joined(parts, f"head {name} {index}", targets[0].device) for name in ("inputs", "gradients")
            )
            if len(inputs):
                yield from head_changes(
                    targets, inputs, gradients, targets is heads[-1], fall, learning_rate, self.state
                )

    def _layer_changes(
        self, parts: list[Measurement], step: Step, rate: float, fall: float
    ) -> Iterator[tuple[Target, LowRank]]:
        if not (layers := self.layers):
            return
        sizes = torch.stack([part["sizes"] for part in parts]).mean(0).tolist()
        direct = [size * self.state.get("direct", {}).get(t.name, 0.0) for t, size in zip(layers, sizes, strict=True)]
        mixing, along_stream, directions = self._estimates(parts, direct, rate, fall, layers[-1].device)
        damping, learnt = (
            self.damping * directions * min(max(len(mixing) / 16, 1), 8),
            [len(p["gradients"]) for p in parts],
        )
        mixed: tuple[str, Tensor] | None = None
        for index, target in enumerate(layers):
            if mixed is None or mixed[0] != self._noise_of.get(target.name):
                signs = [
                    self.signs(target, replace(step, share=int(p["share"])), p["responses"][..., 0].numel())
                    for p in parts
                ]
                mixed = (
                    self._noise_of.get(target.name, target.name),
                    mixing.to(target.device) @ torch.cat(signs).float(),
                )
            change = mixed[1].to(target.device)
            change = change + direct[index] * along_stream.to(target.device) if direct[index] else change
            if f"inputs {index}" in parts[0]:  # otherwise it has the same inputs as the layer before
                samples = [part[f"inputs {index}"].to(target.device) for part in parts]
                ordered = [s[:n] for s, n in zip(samples, learnt, strict=True)] + [
                    s[n:] for s, n in zip(samples, learnt, strict=True)
                ]
                solved = solving.ridge(torch.cat(ordered).float(), len(mixing), damping, self.centring)
            yield target, LowRank(-sizes[index] * change.T, *solved)

    def _estimates(
        self, parts: list[Measurement], direct: list[float], rate: float, fall: float, device: torch.device
    ) -> tuple[Tensor, Tensor, float]:
        """How much of each copy's ξ each token takes, its step along the stream, and the gradients' effective rank.

        Each estimate gets a Polyak step, aimed at its share of the `fall` in loss, within a limit on its length.
        """
        gradients, responses = _joined(parts, "gradients", device), _joined(parts, "responses", device)
        energy, limit = sum(float(part["energy"]) for part in parts), self.longest_step * rate
        owners, start = [], 0
        for part in parts:
            owners.append(start + torch.arange(len(part["responses"]), device=device) % len(part["gradients"]))
            start += len(part["gradients"])

        def scaled(slopes: Tensor, share: float, tokens: Tensor, curvature: float, length: float) -> Tensor:
            covered = float(tokens.square().sum()) / energy  # how much of the loss these tokens stand for
            return slopes * min(share * fall * covered / (curvature + solving.TINY), limit / (length + solving.TINY))

        own, copies = solving.own_slopes(gradients, responses, torch.cat(owners))
        means = own / copies.clamp(min=1)[:, None]
        length = float(means.norm()) / math.sqrt(int(copies.count_nonzero()))
        mixing = scaled(means, self.own_share, gradients[copies > 0], float((own * means).sum()), length)

        pooled, curvature, directions = solving.flattened(solving.pooled_slopes(gradients, responses))
        mixing += scaled(pooled, self.pooled_share, gradients, curvature, float(pooled.norm()) / math.sqrt(len(pooled)))

        along, curvature, _ = solving.flattened(gradients)
        reach = sum(size**2 for size in direct)
        length = float(along.square().mean().sqrt()) * math.sqrt(reach / len(direct))
        return mixing, scaled(along, self.direct_share, gradients, curvature * reach, length), directions

    def _head_layers(self) -> dict[nn.Module, list[Target]]:
        modules = dict.fromkeys(target.module for target in self._heads)
        return {module: [target for target in self._heads if target.module is module] for module in modules}


def _joined(parts: list[Measurement], name: str, device: torch.device) -> Tensor:
    return torch.cat([part[name].to(device) for part in parts])
