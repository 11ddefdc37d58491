"""Turns a step's measurements into changes of the model. It holds no state of the weights' size."""

import math
import time
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch

from hf_quzo.errors import check_format_version
from hf_quzo.estimators import Estimator, Measurement, Step, Target
from hf_quzo.estimators.selection import has_adapter
from hf_quzo.estimators.targets import CodesTarget, GatheredTarget
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.quant.randomness import Stream
from hf_quzo.quant.update import Tally
from hf_quzo.training import replicas
from hf_quzo.training.health import Health

FORMAT_VERSION = 1


class QuZOOptimizer(torch.optim.Optimizer):
    def __init__(self, estimator: Estimator, learning_rate: float, seed: int) -> None:
        super().__init__([torch.zeros(0)], {"lr": learning_rate})  # schedulers need a group to keep the rate in
        self.seed, self.total_steps, self.index = seed, 1, 0
        self.measurements: list[Measurement] = []
        self.health, self.seconds = Health(), 0.0
        self._tally, self._losses = Tally(), list[float]()  # since the last report
        self.saved_estimator: dict[str, Any] | None = None  # from a checkpoint, until the estimator is settled on
        self.use(estimator)

    def use(self, estimator: Estimator) -> None:
        if self.saved_estimator and self.saved_estimator["name"] == estimator.name:
            estimator.adopt(self.saved_estimator["state"])
        self.estimator = estimator
        self.retarget()

    def retarget(self) -> None:
        self._targets = list(self.estimator.targets)

    def set_peak_rate(self, rate: float, scheduler: Any) -> None:
        """For when "auto" changes its mind at the first batch, after the schedule has been made."""
        group = self.param_groups[0]
        if peak := group.get("initial_lr", group["lr"]):
            group["lr"] *= rate / peak
        if hasattr(scheduler, "base_lrs"):
            group["initial_lr"], scheduler.base_lrs, scheduler._last_lr = rate, [rate], [group["lr"]]

    def begin_step(self, index: int, total_steps: int) -> None:
        self.index, self.total_steps, self.measurements = index, total_steps, []
        finished = set(self._finished_after(index))
        self.estimator.targets = [target for target in self._targets if target not in finished]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        started, rate = time.perf_counter(), float(self.param_groups[0]["lr"])
        measurements, self.measurements = replicas.all_measurements(self.measurements), []
        step = Step(self.seed, self.index, shares=len(measurements))
        self._losses.append(sum(float(measurement["loss"]) for measurement in measurements))
        if all(bool(value.isfinite().all()) for measurement in measurements for value in measurement.values()):
            self.health.note(self._losses[-1], rate)
            for target, change in self.estimator.updates(measurements, step, rate) if rate else ():
                self._tally += target.add(change, step.stream("rounding", target.name, device=target.device))
        else:
            self.health.skip(self.index)
        self._finish(self._finished_after(self.index + 1))
        self.seconds += time.perf_counter() - started

    @torch.no_grad()
    def finish(self, model: torch.nn.Module) -> None:
        """Round in all that is still gathered, by this run or by one before it, so that the model is codes alone."""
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
        shares = {"codes_changed": tally.changed / codes, "codes_clamped": tally.clamped / codes}
        return {"loss": fmean(finite) if finite else math.nan, **shares}

    def _finished_after(self, steps: int) -> list[Target]:
        """From the bottom up, so that the layers above can still learn to make up for the rounding."""
        gathering: list[Target] = [target for target in self._targets if isinstance(target, GatheredTarget)]
        if steps >= self.total_steps:
            return gathering
        remaining = 1 - steps / self.total_steps
        if remaining >= self.estimator.settling:
            return []
        return gathering[: int(len(gathering) * (1 - remaining / self.estimator.settling))]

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
        self.health, self.seconds, self.saved_estimator = Health(**own["health"]), own["seconds"], own["estimator"]
        self.use(self.estimator)
