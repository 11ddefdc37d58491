"""One search from start to finish: the generations, the choice of what to keep, and its scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_quzo.blackbox.protocol import Vector
from hf_quzo.blackbox.user import report
from hf_quzo.blackbox.user.calibration import Calibration, apply_calibration
from hf_quzo.blackbox.user.choice import Calibrated, calibrate_if_better, is_clearly_worse
from hf_quzo.blackbox.user.config import CBPConfig
from hf_quzo.blackbox.user.losses import row_weights
from hf_quzo.blackbox.user.requests import Requests
from hf_quzo.blackbox.user.schedule import Schedule
from hf_quzo.blackbox.user.search import Search
from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Example
from hf_quzo.workflow.console import Console


class Rows(NamedTuple):
    examples: list[Example]
    targets: np.ndarray  # (examples, candidates)
    origin: str  # of the targets, as `scored_on` names it

    def take(self, indices: list[int]) -> "Rows":
        return Rows([self.examples[index] for index in indices], self.targets[indices], self.origin)


class Outcome(NamedTuple):
    vector: Vector
    calibration: Calibration | None
    results: dict[str, Any]


@dataclass
class Stages:
    """`schedule` numbers `rows`. The scores are on `scored`, which has no say in the vector or in what is kept."""

    requests: Requests
    config: CBPConfig
    schedule: Schedule
    rows: Rows
    scored: Rows
    classes: bool

    def __post_init__(self) -> None:
        self._calibrate = self.classes and self.config.calibrate
        self._weights = row_weights(self.rows.targets, self.classes)
        self._z0 = self.requests.info["z0"]

    def run(self, console: Console) -> Outcome:
        calibrating = self.rows.take(self.schedule.calibrating)
        with console.bar("Searching", self.schedule.evaluations, "evaluation") as bar:
            vector = self._search(bar)
            final = self._scores([self._z0, vector], calibrating.examples + self.scored.examples)
            bar.update(bar.total - bar.n)
        at_z0, at_vector = final[:, : len(calibrating.examples), : calibrating.targets.shape[1]]
        untuned = self._calibrated(at_z0)
        tuned = self._calibrated(at_vector)
        keeps_z0 = self._did_harm(tuned, untuned)

        at_z0, at_vector = final[:, len(calibrating.examples) :, : self.scored.targets.shape[1]]
        calibrated = apply_calibration(untuned.calibration, at_z0)
        after = apply_calibration(tuned.calibration, at_vector)
        results = self._results(at_z0, calibrated, after, keeps_z0)
        if keeps_z0:
            return Outcome(self._z0, untuned.calibration, results)
        return Outcome(vector, tuned.calibration, results)

    def _search(self, bar: Any) -> Vector:
        """A row that the server had to cut is left out, since what decides its label may be gone."""
        config = self.config
        guided = config.search == "guided"
        search = Search(self._z0, config.step_size, self.schedule.population, config.seed, guided, self._calibrate)
        has_learnt = False
        for batch in self.schedule.batches:
            examples = self.rows.take(batch).examples
            scores = self._scores(search.ask(), examples)[:, :, : self.rows.targets.shape[1]]
            is_whole = np.array([example not in self.requests.truncated for example in examples])
            if is_whole.any():
                whole = np.array(batch)[is_whole].tolist()
                loss = search.tell(scores[:, is_whole], self.rows.targets[whole], self._weights[whole], whole)
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                has_learnt = True
            bar.update(self.schedule.population)
        if not has_learnt:
            raise QuZOError(
                f"No row that was searched on fits the server's limit of {self.requests.limits.tokens:,} tokens. "
                "Shorten the texts, or ask the provider to raise --max_tokens."
            )
        return search.best_guess

    def _scores(self, vectors: list[Vector], examples: list[Example]) -> np.ndarray:
        """Padded to the most candidates that any row has."""
        scores = self.requests.scores(vectors, examples)
        missing = max(self.rows.targets.shape[1], self.scored.targets.shape[1]) - scores.shape[2]
        return np.pad(scores, [(0, 0), (0, 0), (0, missing)], constant_values=-np.inf)

    def _calibrated(self, scores: np.ndarray) -> Calibrated:
        if not self._calibrate:
            return Calibrated(scores)
        rows = self.schedule.calibrating
        return calibrate_if_better(scores, self.rows.targets[rows], self._weights[rows])

    def _did_harm(self, tuned: Calibrated, untuned: Calibrated) -> bool:
        count = self.schedule.choosing
        rows = self.schedule.calibrating[:count]
        targets = self.rows.targets[rows]
        return is_clearly_worse(tuned.scores[:count], untuned.scores[:count], targets, self._weights[rows])

    def _results(self, before: np.ndarray, calibrated: np.ndarray, after: np.ndarray, keeps_z0: bool) -> dict[str, Any]:
        targets = self.scored.targets
        has_labels = self.scored.origin != report.LOCAL_MODEL
        name = "accuracy" if has_labels else "agreement"
        results = {
            "kept": "z0" if keeps_z0 else "tuned",
            "scored_on": self.scored.origin,
            "metric": report.main_metric(self.classes, name),
            "before": report.measure(before, targets, self.classes, name),
            "after": report.measure(after, targets, self.classes, name),
        }
        if self._calibrate:
            results["calibrated"] = report.measure(calibrated, targets, self.classes, name)
        if has_labels:
            results["comparison"] = report.compare(before, calibrated if keeps_z0 else after, targets, self.classes)
        return results
