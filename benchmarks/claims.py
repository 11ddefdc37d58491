"""The QuZO paper's claims, tried on SmolLM2-135M, and in the long runs on pythia-31m."""

import argparse
import sys
from typing import Any

from accuracy import ALPACA, REASONING
from beside_lora import ON_INT8
from harness import Suite, print_header, print_row, summary
from long_runs import GRIDS, STEPS, compare

BITS, DIRECTION_STEPS = (8, 4, 2), 60
ONE_DIRECTION = {"target_modules": "all-linear"}  # for the batch, in every layer
QUICK_TASKS, QUICK_STEPS = ("trec", "sst2"), 400


def quick_beside_lora(suite: Suite) -> None:
    print_header("task", "the best LoRA", *(f"`qrge2` on {grid}, and its time over LoRA's" for grid in GRIDS))
    quick = [{"method": "qrge2", "steps": QUICK_STEPS, "weights": grid} for grid in GRIDS]
    for contest in (contest for contest in ON_INT8 if contest.task in QUICK_TASKS):
        calls = [{"task": contest.task, **call} for call in (contest.best_lora(suite), *quick)]
        lora, *ours = suite.run_all("tuning.tune", calls)
        cells = (f"{summary([run], 'accuracy')}, {run['seconds'] / lora['seconds']:.1f}" for run in ours)
        print_row(contest.name, contest.cell([lora]), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--steps", type=int, default=STEPS)
    own, sys.argv[1:] = parser.parse_known_args()
    suite = Suite(f"{__doc__} --steps N sets the length of the long runs ({STEPS}).")

    def trec(name: str, method: str, steps: int, variants: list[dict[str, Any]]) -> None:
        cells = (suite.run_seeds("tuning.tune", task="trec", method=method, steps=steps, **how) for how in variants)
        print_row(name, *(summary(runs, "accuracy") for runs in cells))

    if suite.wants("default"):
        quick_beside_lora(suite)
    if suite.wants("reward"):
        run = suite.run("reward.tune")
        print_header("snips_json", *run["before"])
        print_row("untuned", *(f"{value:.2f}" for value in run["before"].values()))
        print_row(f"{run['steps']} steps, {run['seconds']:.0f} s", *(f"{value:.2f}" for value in run["after"].values()))
    if suite.wants("bits"):
        print_header(f"TREC, int8, {DIRECTION_STEPS} steps", *(f"{bits}-bit directions" for bits in BITS))
        for method in ("qrge2", "qrge1"):
            trec(f"`{method}`", method, DIRECTION_STEPS, [{"perturbation_bits": bits} | ONE_DIRECTION for bits in BITS])
            moments = suite.run("passes.direction_moments", method=method, bits=BITS)
            print_row("its stretch, and correlation", *(f"{a:.2f}, {b:.2f}" for a, b in moments.values()))
        trec("`mezo`, whose directions are float", "mezo", DIRECTION_STEPS, [{}])
    if suite.wants("long runs"):
        compare(suite, own.steps)
    if suite.wants("zero-shot"):
        print_header(f"zero-shot, first {REASONING['rows']} rows", "ARC-Easy", "PIQA")
        tasks, rows = REASONING["also"], REASONING["rows"]
        before = suite.run_all("tuning.tune", [{"task": task, "method": "untuned", "rows": rows} for task in tasks])
        print_row("untuned", *(summary([run], "accuracy") for run in before))
        after = ALPACA.runs(suite, "auto", **ALPACA.int8_extras)
        print_row(f"after {ALPACA.steps} steps on Alpaca", *(summary(after, task) for task in tasks))


if __name__ == "__main__":
    main()
