"""Whether the defaults hold on other sizes and families: a short run on labels and one on text."""

from benchmarks.runner import Runner
from benchmarks.tables import Cells, score_cell
from benchmarks.tuning import tune, untuned

ROWS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B",
    "GPT-2": "openai-community/gpt2",
    "Pythia-160m": "EleutherAI/pythia-160m",
    "flan-t5-small": "google/flan-t5-small",
}
COLUMNS = {
    "TREC, 500 rows, 40 steps": ({"task": "trec"}, 40, "accuracy"),
    "snips_json, loss on 64 rows, 20 steps": ({"task": "snips_json", "rows": 64}, 20, "loss"),
}


def measure(runner: Runner, model: str) -> Cells:
    for column, (call, steps, metric) in COLUMNS.items():
        before = runner.run_once(untuned, **call, model=model)
        runs = [runner.run(tune, **call, model=model, steps=steps, seed=seed) for seed in range(runner.seeds)]
        yield column, f"{score_cell([before], metric)} to {score_cell(runs, metric)}"
