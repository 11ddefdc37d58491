"""Score and time beside LoRA at its best. Every choice, for either side, is made on held-out training rows."""

from dataclasses import dataclass
from typing import Any

from harness import Result, Suite, mean, print_header, print_row, summary

RATES, OTHER_DEPTHS = (1e-3, 3e-3, 1e-2), (0.25, 1.0)
BASES = ("int8", "float32", "bfloat16")
MARGIN = 0.01  # of the score


@dataclass
class Contest:
    name: str
    task: str
    metric: str
    lora_steps: tuple[int, ...]  # at half depth
    searched: int  # the length that the rate and the depth are searched at
    steps: tuple[int, ...]  # ours
    held_out: int = 400
    seeds: int = 3

    def trial(self, suite: Suite, **run: Any) -> Result:
        return suite.run("tuning.tune", task=self.task, searching=True, rows=self.held_out, **run)

    def merit(self, suite: Suite, **run: Any) -> float:
        """Of a rate and a depth. Text is judged by its loss, since few rows are exactly right after a short run."""
        found = self.trial(suite, **run)
        return -found["loss"] if "loss" in found else found[self.metric]

    def best_lora(self, suite: Suite, weights: str) -> list[dict[str, Any]]:
        """Its runs of each length. The rate is searched first, and then the depth at equal time."""

        def run(rate: float, depth: float, **length: float) -> dict[str, Any]:
            return {"method": "lora", "weights": weights, "rival": {"rate": rate, "depth": depth}, **length}

        steps = self.searched
        rate = max(RATES, key=lambda rate: self.merit(suite, **run(rate, 0.5, steps=steps)))
        seconds = round(self.trial(suite, **run(rate, 0.5, steps=steps))["seconds"])
        runs = [run(rate, 0.5, steps=steps), *(run(rate, depth, seconds=seconds) for depth in OTHER_DEPTHS)]
        best = max(runs, key=lambda run: self.merit(suite, **run))
        stretch = self.trial(suite, **best)["steps"] / steps
        return [run(rate, best["rival"]["depth"], steps=round(length * stretch)) for length in self.lora_steps]

    def shortest(self, suite: Suite, runs: list[dict[str, Any]], rivals: list[dict[str, Any]]) -> dict[str, Any]:
        """The first run that comes within the margin of the best of the `rivals`, or else the last."""

        def score(run: dict[str, Any]) -> float:
            return self.trial(suite, **run)[self.metric]

        return next((run for run in runs[:-1] if score(run) >= max(map(score, rivals)) - MARGIN), runs[-1])

    def report(self, suite: Suite, run: dict[str, Any]) -> list[Result]:
        return suite.run_all("tuning.tune", [{"task": self.task, **run, "seed": seed} for seed in range(self.seeds)])


CONTESTS = [
    Contest("TREC", "trec", "accuracy", (20, 40, 80), 40, (10, 20, 40, 80, 120)),
    Contest("snips_json, exact match", "snips_json", "exact_match", (60,), 20, (60,), held_out=100, seeds=1),
]


def quickest_base(suite: Suite) -> str:
    """The weights under which LoRA takes the most steps in a given time on this machine."""
    run = {"task": "trec", "method": "lora", "seconds": 8, "searching": True, "rows": 1}
    timed = {weights: suite.run("tuning.tune", **run, weights=weights) for weights in BASES}
    return min(BASES, key=lambda weights: timed[weights]["seconds"] / timed[weights]["steps"])


def main() -> None:
    suite = Suite(__doc__)
    weights = quickest_base(suite)
    print_header("task", "untuned", "LoRA", "its weights, rate and depth", "hf_quzo", "time over LoRA's")
    for contest in (contest for contest in CONTESTS if suite.wants(contest.name)):
        lengths = contest.best_lora(suite, weights)
        ladder = [{"method": "auto", "steps": steps} for steps in contest.steps]
        lora, ours = (contest.report(suite, contest.shortest(suite, runs, lengths)) for runs in (lengths, ladder))
        cells = [
            f"{summary(runs, contest.metric)} in {mean(runs, 'seconds'):.0f} s ({mean(runs, 'steps'):.0f} steps)"
            for runs in (lora, ours)
        ]
        untuned = summary([suite.run("tuning.tune", task=contest.task, method="untuned")], contest.metric)
        settings = f"{weights}, {lengths[0]['rival']['rate']:g}, {lengths[0]['rival']['depth']:g}"
        ratio = f"{mean(ours, 'seconds') / mean(lora, 'seconds'):.2f}"
        print_row(contest.name, untuned, cells[0], settings, cells[1], ratio)


if __name__ == "__main__":
    main()
