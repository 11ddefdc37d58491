"""What the default settings reach on each kind of task, on int8 and int4, beside LoRA with AdamW."""

from typing import Any

from harness import Result, Suite, mean, print_header, print_row

BASE, LARGE = "FacebookAI/roberta-base", "FacebookAI/roberta-large"
# name: (what is run, its metric, our steps, LoRA's steps, seeds)
ROWS: dict[str, tuple[dict[str, Any], str, int, int, int]] = {
    "TREC": ({"task": "trec"}, "accuracy", 120, 40, 3),
    "SST-2": ({"task": "sst2"}, "accuracy", 120, 40, 1),
    "financial_phrasebank": ({"task": "financial_phrasebank"}, "accuracy", 120, 40, 1),
    "RTE": ({"task": "rte"}, "accuracy", 80, 30, 1),
    "SQuAD, exact match": ({"task": "squad"}, "exact_match", 40, 20, 1),
    "Alpaca, loss": ({"task": "alpaca"}, "loss", 40, 20, 1),
    "COPA": ({"task": "copa"}, "accuracy", 60, 30, 1),
    "ARC-Easy": ({"task": "arc_easy", "rows": 500}, "accuracy", 60, 20, 1),
    "RoBERTa-large, TREC 16-shot": ({"task": "trec", "model": LARGE, "shots": 16}, "accuracy", 150, 0, 1),
    "RoBERTa-large, SST-2 16-shot": ({"task": "sst2", "model": LARGE, "shots": 16}, "accuracy", 150, 0, 1),
    "RoBERTa-base, TREC with a new head": ({"model": BASE}, "accuracy", 150, 60, 1),
}
VARIANTS = {
    "TREC, int4, 500 steps": {"task": "trec", "weights": "int4", "method": "auto", "steps": 500},
    "TREC, int4, LoRA trained by probe, 120 steps": {
        "task": "trec",
        "weights": "int4",
        "method": "auto",
        "steps": 120,
        "peft": "lora",
    },
    "SST-2, int8, qrge2, 100 steps": {"task": "sst2", "method": "qrge2", "steps": 100},
    "SST-2, int4, qrge2, 200 steps": {"task": "sst2", "weights": "int4", "method": "qrge2", "steps": 200},
}


def cell(runs: list[Result], metric: str) -> str:
    if not runs:
        return ""
    score = f"{mean(runs, metric):.3f}" if metric == "loss" else f"{mean(runs, metric):.1%}"
    return score + f" ({mean(runs, 'seconds'):.0f} s)" * bool(runs[0]["steps"])


def main() -> None:
    suite = Suite(__doc__)
    print_header("task", "rows", "steps, ours / LoRA's", "seeds", "untuned", "LoRA", "int8", "int4 untuned", "int4")
    for name, (run, metric, steps, lora_steps, seeds) in ROWS.items():
        if not suite.wants(name):
            continue
        function, untuned = ("tuning.tune", [{"method": "untuned"}]) if "task" in run else ("tuning.tune_new_head", [])
        ours = [{"method": "auto", "steps": steps, "seed": seed} for seed in range(seeds)]
        lora = [{"method": "lora", "steps": lora_steps, "seed": seed} for seed in range(seeds) if lora_steps]
        columns = [untuned, lora, ours, *([call | {"weights": "int4"} for call in calls] for calls in (untuned, ours))]
        results = [suite.run_all(function, [run | call for call in calls]) for calls in columns]
        print_row(
            name,
            results[2][0]["rows"],
            f"{steps} / {lora_steps or '-'}",
            seeds,
            *(cell(runs, metric) for runs in results),
        )
    print_header("variant", "accuracy")
    for name, run in VARIANTS.items():
        if suite.wants(name):
            print_row(name, cell([suite.run("tuning.tune", **run)], "accuracy"))


if __name__ == "__main__":
    main()
