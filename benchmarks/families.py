"""Whether the defaults hold on other sizes and families: a short run on labels and one on text, on int8."""

from harness import Suite, print_header, print_row, summary

MODELS = (
    "HuggingFaceTB/SmolLM2-360M",
    "HuggingFaceTB/SmolLM2-1.7B",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
    "google/flan-t5-small",
)
RUNS = {
    "TREC, 40 steps": ({"task": "trec"}, 40, "accuracy"),
    "snips_json, loss, 20 steps": ({"task": "snips_json", "rows": 64}, 20, "loss"),
}


def main() -> None:
    suite = Suite(__doc__)
    print_header("model", *RUNS)
    for model in filter(suite.wants, MODELS):
        cells = []
        for run, steps, metric in RUNS.values():
            untuned = suite.run("tuning.tune", **run, model=model, method="untuned")
            tuned = suite.run_seeds("tuning.tune", **run, model=model, method="probe", steps=steps)
            cells.append(f"{summary([untuned], metric)} to {summary(tuned, metric)}")
        print_row(model.partition("/")[2], *cells)


if __name__ == "__main__":
    main()
