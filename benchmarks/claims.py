"""The QuZO paper's claims, tried on SmolLM2-135M."""

from typing import Any

from accuracy import ALPACA, REASONING
from harness import Suite, print_header, print_row, summary

BITS, GRIDS = (8, 4, 2), {"float8": {"weights": "float8"}, "int8": {}, "int4": {"weights": "int4"}}
DIRECTION_STEPS, GRADIENT_STEPS = 60, 20


def main() -> None:
    suite = Suite(__doc__)

    def trec(name: str, method: str, steps: int, variants: list[dict[str, Any]]) -> None:
        cells = (suite.run_seeds("tuning.tune", task="trec", method=method, steps=steps, **how) for how in variants)
        print_row(name, *(summary(runs, "accuracy") for runs in cells))

    if suite.wants("bits"):
        print_header(f"TREC, int8, {DIRECTION_STEPS} steps", *(f"{bits}-bit directions" for bits in BITS))
        for method in ("qrge2", "qrge1"):
            trec(f"`{method}`", method, DIRECTION_STEPS, [{"perturbation_bits": bits} for bits in BITS])
            moments = suite.run("passes.direction_moments", method=method, bits=BITS)
            print_row("its stretch, and correlation", *(f"{a:.2f}, {b:.2f}" for a, b in moments.values()))
        trec("`mezo`, whose directions are float", "mezo", DIRECTION_STEPS, [{}])
    if suite.wants("longer"):
        print_header("SST-2", "untuned", "`qrge2`")
        for name, grid, steps in [("int8", GRIDS["int8"], 100), ("int4", GRIDS["int4"], 200)]:
            calls = [{"method": "untuned"}, {"method": "qrge2", "steps": steps}]
            runs = suite.run_all("tuning.tune", [{"task": "sst2", **grid, **call} for call in calls])
            print_row(f"{name}, {steps} steps", *(summary([run], "accuracy") for run in runs))
    if suite.wants("straight-through"):
        print_header("TREC", *GRIDS)
        for name, method, steps in [
            ("straight-through", "ste", GRADIENT_STEPS),
            ("`probe`", "probe", GRADIENT_STEPS),
            ("`qrge2`", "qrge2", DIRECTION_STEPS),
        ]:
            bits = {"perturbation_bits": 4} if method == "qrge2" else {}
            trec(f"{name}, {steps} steps", method, steps, [bits | grid for grid in GRIDS.values()])
    if suite.wants("zero-shot"):
        print_header(f"zero-shot, first {REASONING['rows']} rows", "ARC-Easy", "PIQA")
        tasks, rows = REASONING["also"], REASONING["rows"]
        before = suite.run_all("tuning.tune", [{"task": task, "method": "untuned", "rows": rows} for task in tasks])
        print_row("untuned", *(summary([run], "accuracy") for run in before))
        after = ALPACA.runs(suite, "auto", **ALPACA.int8_extras)
        print_row(f"after {ALPACA.steps} steps on Alpaca", *(summary(after, task) for task in tasks))


if __name__ == "__main__":
    main()
