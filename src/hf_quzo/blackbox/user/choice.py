"""Which to keep, z0 or the tuned vector, and whether to calibrate it: judged on rows that the search never saw."""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from hf_quzo.blackbox.user.calibration import Calibration, cross_calibrated
from hf_quzo.blackbox.user.losses import cross_entropy


class Judged(NamedTuple):
    metrics: dict[str, float]
    calibration: Calibration | None


class Judge(NamedTuple):
    """The first `held_out` rows are judged. The others only help to calibrate."""

    golds: np.ndarray
    weights: np.ndarray
    held_out: int
    classes: bool

    @property
    def metric(self) -> str:
        return "balanced_accuracy" if self.classes else "accuracy"

    def plain(self, scores: np.ndarray) -> Judged:
        return Judged(self._metrics(scores[: self.held_out]), None)

    def calibrated(self, scores: np.ndarray) -> Judged:
        """Or plain, if that is no worse."""
        metrics = self._metrics(cross_calibrated(scores, self.golds, self.weights, self.held_out))
        calibrated = Judged(metrics, Calibration.fit(scores, self.golds, self.weights))
        return max(self.plain(scores), calibrated, key=self.merit)

    def merit(self, judged: Judged) -> tuple[float, float]:
        return judged.metrics[self.metric], -judged.metrics["loss"]

    def _metrics(self, scores: np.ndarray) -> dict[str, float]:
        golds, weights = self.golds[: self.held_out], self.weights[: self.held_out]
        right = scores.argmax(1) == golds
        by_class = {self.metric: fmean(right[golds == gold].mean() for gold in set(golds))} if self.classes else {}
        loss = cross_entropy(scores, golds, weights)[0]
        return {"accuracy": float(right.mean()), **by_class, "loss": loss, "rows": len(golds)}


def verdict(results: dict[str, Any]) -> str:
    if "metric" not in results:
        return "The budget allows no search, so z0 is kept."
    name, before, after = results["metric"], results["before"], results["after"]
    figures = f"On {after['rows']} held-out rows, {name.replace('_', ' ')} is {before[name]:.1%} with z0"
    if "calibrated" in results:
        figures += f", {results['calibrated'][name]:.1%} with calibration alone,"
    figures += f" and {after[name]:.1%} tuned."
    return figures + " The search did not help, so z0 is kept." * (results["kept"] == "z0")
