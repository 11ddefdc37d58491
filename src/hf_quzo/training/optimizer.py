"""Turns a step's measurements into changes of the model. It holds no state of the weights' size."""

import math
import time
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from hf_quzo.errors import check_format_version
from hf_quzo.estimators import Estimator, Measurement, Step, Target
from hf_quzo.estimators.base import map_tensors
from hf_quzo.estimators.targets import CodesTarget, PendingTarget
from hf_quzo.modeling.structure import has_adapter
from hf_quzo.quant.layouts.base import RoundingStats
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.quant.randomness import Stream
from hf_quzo.training import replicas
from hf_quzo.training.health import Health

FORMAT_VERSION = 4


class QuZOOptimizer(torch.optim.Optimizer):
    """What `QuZOTrainer` gives to Trainer as its optimizer.

    Attributes:
        measurements: Of this process's micro-batches in the present step.
        anchor_measurements: Of the anchors. They enter the update, and are logged apart from the loss.
        seconds: The time spent in steps and in rounding.
    """

    def __init__(self, estimator: Estimator, learning_rate: float, seed: int) -> None:
        super().__init__([torch.zeros(0)], {"lr": learning_rate})  # schedulers need a group to keep the rate in
        self.estimator = estimator
        self.seed = seed
        self.index = 0
        self.total_steps = 1
        self.measurements: list[Measurement] = []
        self.anchor_measurements: list[Measurement] = []
        self.health = Health()
        self.seconds = 0.0
        self._targets = list(estimator.targets)
        # Since the last report:
        self._rounding = RoundingStats()
        self._losses: list[float] = []
        self._anchor_losses: list[float] = []

    def begin_step(self, index: int, total_steps: int) -> None:
        self.index = index
        self.total_steps = total_steps
        self.measurements = []
        self.anchor_measurements = []
        finished = set(self._finished_after(index))
        self.estimator.targets = [target for target in self._targets if target not in finished]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        started = time.perf_counter()
        by_process = replicas.all_measurements([{"data": self.measurements, "anchors": self.anchor_measurements}])
        on_data = [found for own in by_process for found in own["data"]]
        on_anchors = [found for own in by_process for found in own["anchors"]]
        self.measurements = []
        self.anchor_measurements = []
        self._losses.append(_total_loss(on_data))
        if on_anchors:
            self._anchor_losses.append(_total_loss(on_anchors))
        if _are_finite(on_data + on_anchors):
            self._update(on_data + on_anchors)
        else:
            self.health.skip(self.index)
        self._finish(self._finished_after(self.index + 1))
        self.seconds += time.perf_counter() - started

    def _update(self, measurements: list[Measurement]) -> None:
        rate = float(self.param_groups[0]["lr"])
        if self._losses[-1]:  # a batch without labels is no measure of how the run began
            self.health.note(self._losses[-1], rate)
        if not rate:
            return
        step = Step(self.seed, self.index, num_shards=len(measurements))
        for target, change in self.estimator.updates(measurements, step, rate):
            self._rounding += target.add(change, step.stream("rounding", target.name, device=target.device))

    @torch.no_grad()
    def finish(self, model: torch.nn.Module) -> None:
        """Round in all that is still pending, by this run or by one before it, so that the model is codes alone."""
        started = time.perf_counter()
        self._finish(self._targets)
        if not has_adapter(model):
            self._finish([CodesTarget(name, layer) for name, layer in quantized_layers(model).items()])
        self.seconds += time.perf_counter() - started

    def take_report(self) -> dict[str, float]:
        """Means a step since the last call. Trainer's own figure for the loss would show a NaN as 0."""
        layers = [target.module for target in self._targets if isinstance(target.module, QuantLinear)]
        codes = max(1, sum(math.prod(layer.matrix.shape) for layer in layers) * len(self._losses))
        finite = [loss for loss in self._losses if math.isfinite(loss)]
        report = {
            "loss": fmean(finite) if finite else math.nan,
            "codes_changed": self._rounding.changed / codes,
            "codes_clamped": self._rounding.clamped / codes,
        }
        if self._anchor_losses:
            report["anchor_loss"] = fmean(self._anchor_losses)
        self._rounding = RoundingStats()
        self._losses = []
        self._anchor_losses = []
        return report

    def _finished_after(self, steps: int) -> list[Target]:
        """From the bottom up, so that the layers above can still learn to make up for the rounding."""
        pending: list[Target] = [target for target in self._targets if isinstance(target, PendingTarget)]
        if steps >= self.total_steps:
            return pending
        remaining = 1 - steps / self.total_steps
        if remaining >= self.estimator.merge_fraction:
            return []
        return pending[: int(len(pending) * (1 - remaining / self.estimator.merge_fraction))]

    def _finish(self, targets: list[Target]) -> None:
        for target in targets:
            self._rounding += target.finish(Stream(self.seed, "finish", target.name, device=target.device))

    def state_dict(self) -> dict[str, Any]:
        own = {
            "format_version": FORMAT_VERSION,
            "estimator": {"name": self.estimator.name, "state": self.estimator.state_dict()},
            "health": asdict(self.health),
            "seconds": self.seconds,
        }
        return {**super().state_dict(), "quzo": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("quzo", {})
        check_format_version(own.get("format_version"), FORMAT_VERSION, "The checkpoint's optimizer.pt")
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self.health = Health(**own["health"])
        self.seconds = own["seconds"]
        # Before version 3, probe's state held only measurements of the model, which the first batch has taken afresh.
        if own["format_version"] >= 3 or own["estimator"]["name"] != "probe":
            self.estimator.adopt(own["estimator"]["state"])
        self._targets = list(self.estimator.targets)


def _total_loss(measurements: list[Measurement]) -> float:
    return sum(float(measurement["loss"]) for measurement in measurements)


def _are_finite(measurements: list[Measurement]) -> bool:
    checks: list[bool] = []
    map_tensors(lambda tensor: checks.append(bool(tensor.isfinite().all())), measurements)
    return all(checks)
