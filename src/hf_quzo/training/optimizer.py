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
from hf_quzo.quant.layouts.base import Tally
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.quant.randomness import Stream
from hf_quzo.training import replicas
from hf_quzo.training.health import Health

FORMAT_VERSION = 2  # since which the state of qrge2 holds its subspaces


class QuZOOptimizer(torch.optim.Optimizer):
    def __init__(self, estimator: Estimator, learning_rate: float, seed: int) -> None:
        super().__init__([torch.zeros(0)], {"lr": learning_rate})  # schedulers need a group to keep the rate in
        self.seed, self.total_steps, self.index = seed, 1, 0
        self.measurements: list[Measurement] = []
        self.health, self.seconds = Health(), 0.0
        self._tally, self._losses = Tally(), list[float]()  # since the last report
        self.estimator, self._targets = estimator, list(estimator.targets)

    def begin_step(self, index: int, total_steps: int) -> None:
        self.index, self.total_steps, self.measurements = index, total_steps, []
        finished = set(self._finished_after(index))
        self.estimator.targets = [target for target in self._targets if target not in finished]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        started, rate = time.perf_counter(), float(self.param_groups[0]["lr"])
        measurements, self.measurements = replicas.all_measurements(self.measurements), []
        step = Step(self.seed, self.index, num_shards=len(measurements))
        self._losses.append(sum(float(measurement["loss"]) for measurement in measurements))
        finite = list[bool]()
        map_tensors(lambda tensor: finite.append(bool(tensor.isfinite().all())), measurements)
        if all(finite):
            if self._losses[-1]:  # a batch with nothing to teach is no measure of how the run began
                self.health.note(self._losses[-1], rate)
            for target, change in self.estimator.updates(measurements, step, rate) if rate else ():
                self._tally += target.add(change, step.stream("rounding", target.name, device=target.device))
        else:
            self.health.skip(self.index)
        self._finish(self._finished_after(self.index + 1))
        self.seconds += time.perf_counter() - started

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
        tally, self._tally, self._losses = self._tally, Tally(), []
        fractions = {"codes_changed": tally.changed / codes, "codes_clamped": tally.clamped / codes}
        return {"loss": fmean(finite) if finite else math.nan, **fractions}

    def _finished_after(self, steps: int) -> list[Target]:
        """From the bottom up, so that the layers above can still learn to make up for the rounding."""
        pending: list[Target] = [target for target in self._targets if isinstance(target, PendingTarget)]
        if steps >= self.total_steps:
            return pending
        remaining = 1 - steps / self.total_steps
        if remaining >= self.estimator.settling:
            return []
        return pending[: int(len(pending) * (1 - remaining / self.estimator.settling))]

    def _finish(self, targets: list[Target]) -> None:
        for target in targets:
            self._tally += target.finish(Stream(self.seed, "finish", target.name, device=target.device))

    def state_dict(self) -> dict[str, Any]:
        estimator = {"name": self.estimator.name, "state": self.estimator.state}
        own = {"format_version": FORMAT_VERSION, "estimator": estimator, "health": asdict(self.health)}
        return {**super().state_dict(), "quzo": own | {"seconds": self.seconds}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = state_dict.get("quzo", {})
        check_format_version(own.get("format_version"), FORMAT_VERSION, "The checkpoint's optimizer.pt")
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self.health, self.seconds = Health(**own["health"]), own["seconds"]
        self.estimator.adopt(own["estimator"]["state"])
        self._targets = list(self.estimator.targets)
