"""Regression, several labels, preferences and plain text, with the kind inferred, beside LoRA for as many seconds."""

from harness import Suite, print_header, print_row

# For each kind: its metric, the score of a constant answer, our steps, and the rows or blocks that are scored.
KINDS = {
    "regression": ("mean_absolute_error", "median_baseline", 30, 300),
    "multi_label": ("f1", "majority_baseline", 30, 200),
    "preference": ("accuracy", None, 30, 200),
    "text": ("loss", None, 15, 32),
}


def main() -> None:
    suite = Suite(__doc__)
    print_header("kind", "metric", "constant answer", "untuned", "hf_quzo", "LoRA")
    for kind, (metric, baseline, steps, rows) in KINDS.items():
        if suite.wants(kind):
            untuned = suite.run("tuning.tune", task=kind, rows=rows, method="untuned")
            ours = suite.run("tuning.tune", task=kind, rows=rows, method="auto", steps=steps)
            lora = suite.run("tuning.tune", task=kind, rows=rows, method="lora", seconds=round(ours["seconds"]))
            cells = [f"{run[metric]:.3f} ({run['steps']} steps, {run['seconds']:.0f} s)" for run in (ours, lora)]
            constant = f"{untuned[baseline]:.3f}" if baseline else ""
            print_row(f"`{kind}`", metric, constant, f"{untuned[metric]:.3f}", *cells)


if __name__ == "__main__":
    main()
