"""RoBERTa-large with 16 rows a class, beside the accuracy that the MeZO paper reports."""

from benchmarks.runner import Runner
from benchmarks.tables import Cells, mean, score_cell
from benchmarks.tuning import tune, untuned

COMMON = {"model": "FacebookAI/roberta-large", "shots": 16, "rows": 500}
STEPS = 60
ROWS = {"TREC": ("trec", 76.9), "SST-2": ("sst2", 90.5)}


def measure(runner: Runner, row: tuple[str, float]) -> Cells:
    task, published = row
    yield "MeZO's paper", str(published)
    yield "untuned", score_cell([runner.run_once(untuned, task=task, **COMMON)], "accuracy")
    for column, estimator in {"hf_quzo": "auto", "`backprop`": "backprop"}.items():
        call = COMMON | {"task": task, "estimator": estimator, "steps": STEPS}
        runs = [runner.run(tune, **call, seed=seed) for seed in range(runner.seeds)]
        yield column, f"{score_cell(runs, 'accuracy')} in {mean(runs, 'seconds'):.0f} s"
