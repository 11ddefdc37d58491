"""LoRA at its best on one task. Every choice for it is made on held-out training rows."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.runner import Result, Runner
from benchmarks.tables import AMOUNTS, mean, score_cell
from benchmarks.tuning import tune_rival

RATES = (1e-3, 3e-3, 1e-2)
FURTHER_RATE = {1e-3: 3e-4, 1e-2: 3e-2}  # tried where the best is at an end
OTHER_DEPTHS = (0.25, 1.0)
BASES = ("int8", "float32", "bfloat16")


class LoRA(NamedTuple):
    rate: float
    depth: float  # the share of the blocks, from the top
    steps: int


@dataclass(frozen=True)
class Contest:
    task: str
    metric: str
    steps: int  # LoRA's at half depth, from which a search starts
    found: LoRA | None = None  # by an earlier search, which --search repeats
    rows: int | None = None  # of the validation split, from its start
    held_out: int = 200  # training rows, on which a search scores
    most_steps: int = 10**6  # of ours, where more would only learn the rows by heart

    def best_lora(self, runner: Runner) -> LoRA:
        """The rate is searched first, and then the depth at equal time, both on runs of half the length."""
        if self.found and not runner.search:
            return self.found
        common = {"task": self.task, "weights": quickest_base(runner), "held_out": self.held_out}

        def at_rate(rate: float) -> Result:
            return runner.run_once(tune_rival, **common, rate=rate, depth=0.5, steps=self.steps // 2)

        rate = max(RATES, key=lambda rate: self._merit(at_rate(rate)))
        rate = max([rate, FURTHER_RATE.get(rate, rate)], key=lambda rate: self._merit(at_rate(rate)))
        trials = {0.5: at_rate(rate)}
        for depth in OTHER_DEPTHS:
            trials[depth] = runner.run_once(
                tune_rival, **common, rate=rate, depth=depth, seconds=trials[0.5]["seconds"]
            )
        depth = max(trials, key=lambda depth: self._merit(trials[depth]))
        return LoRA(rate, depth, 2 * trials[depth]["steps"])

    def _merit(self, trial: Result) -> float:
        """Text is judged by its loss, since few rows are exactly right after a short run."""
        if "loss" in trial:
            return -trial["loss"]
        if self.metric == "mean_absolute_error":
            return -trial[self.metric]
        return trial[self.metric]

    def lora_runs(self, runner: Runner) -> list[Result]:
        call = {"task": self.task, "weights": quickest_base(runner), "rows": self.rows}
        call |= self.best_lora(runner)._asdict()
        return [runner.run_once(tune_rival, **call, seed=seed) for seed in range(runner.seeds)]

    def cell(self, runs: list[Result]) -> str:
        return f"{score_cell(runs, self.metric)} in {mean(runs, 'seconds'):.0f} s ({mean(runs, 'steps'):.0f} steps)"

    def read_cell(self, cell: str) -> Result:
        """The mean run that `cell` was written from."""
        score, *_, seconds, steps = map(float, re.findall(r"[\d.]+", cell))
        return {self.metric: score if self.metric in AMOUNTS else score / 100, "seconds": seconds, "steps": steps}


def quickest_base(runner: Runner) -> str:
    """The weights under which LoRA takes the most steps in a given time on this machine."""

    def seconds_a_step(weights: str) -> float:
        trial = runner.run_once(tune_rival, task="trec", weights=weights, seconds=8, held_out=1)
        return trial["seconds"] / trial["steps"]

    return min(BASES, key=seconds_a_step)
