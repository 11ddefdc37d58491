"""LoRA at its best on one task. Every choice, for either side, is made on held-out training rows."""

from dataclasses import dataclass, field
from typing import Any

from harness import Result, Suite, mean, summary

RATES, OTHER_DEPTHS = (1e-3, 3e-3, 1e-2), (0.25, 1.0)
FURTHER_RATE = {1e-3: 3e-4, 1e-2: 3e-2}  # tried where the best is at an end
BASES = ("int8", "float32", "bfloat16")
Run = dict[str, Any]  # arguments of tuning.tune


@dataclass
class Contest:
    name: str
    task: str
    metric: str
    steps: int  # LoRA's, at half depth
    common: Run = field(default_factory=dict)  # what else both sides are given
    weights: str = "int8"  # ours
    held_out: int = 200
    found: tuple[float, float, int] | None = None  # LoRA's rate, depth and steps from a search, which --search repeats

    def trial(self, suite: Suite, **run: Any) -> Result:
        return suite.run("tuning.tune", task=self.task, searching=True, **self.common | {"rows": self.held_out}, **run)

    def merit(self, suite: Suite, **run: Any) -> float:
        """Of a rate and a depth. Text is judged by its loss, since few rows are exactly right after a short run."""
        found = self.trial(suite, **run)
        return -found["loss"] if "loss" in found else found[self.metric]

    def best_lora(self, suite: Suite) -> Run:
        """The rate is searched first, and then the depth at equal time, both on runs of half the length."""
        weights, steps = quickest_base(suite), self.steps // 2

        def run(rate: float, depth: float, **length: float) -> Run:
            return {"method": "lora", "weights": weights, "rival": {"rate": rate, "depth": depth}, **length}

        if self.found and not suite.options.search:
            return run(*self.found[:2], steps=self.found[2])

        def best_of(*rates: float) -> float:
            return max(rates, key=lambda rate: self.merit(suite, **run(rate, 0.5, steps=steps)))

        rate = best_of(*RATES)
        rate = best_of(rate, FURTHER_RATE.get(rate, rate))
        seconds = round(self.trial(suite, **run(rate, 0.5, steps=steps))["seconds"])
        runs = [run(rate, 0.5, steps=steps), *(run(rate, depth, seconds=seconds) for depth in OTHER_DEPTHS)]
        best = max(runs, key=lambda run: self.merit(suite, **run))
        return run(rate, best["rival"]["depth"], steps=2 * self.trial(suite, **best)["steps"])

    def ours(self, steps: int, method: str = "auto") -> Run:
        return {"method": method, "steps": steps} | ({} if self.weights == "int8" else {"weights": self.weights})

    def report(self, suite: Suite, run: Run) -> list[Result]:
        return suite.run_seeds("tuning.tune", task=self.task, **self.common, **run)

    def cell(self, runs: list[Result]) -> str:
        return f"{summary(runs, self.metric)} in {mean(runs, 'seconds'):.0f} s ({mean(runs, 'steps'):.0f} steps)"


def describe(lora: Run) -> str:
    return f"{lora['weights']}, {lora['rival']['rate']:g}, {lora['rival']['depth']:g}"


def quickest_base(suite: Suite) -> str:
    """The weights under which LoRA takes the most steps in a given time on this machine."""
    run = {"task": "trec", "method": "lora", "seconds": 8, "searching": True, "rows": 1}
    timed = {weights: suite.run("tuning.tune", **run, weights=weights) for weights in BASES}
    return min(BASES, key=lambda weights: timed[weights]["seconds"] / timed[weights]["steps"])
