"""`estimator="qrge2"` at its default settings, beside the best LoRA."""

from benchmarks.contest import Contest
from benchmarks.runner import Runner
from benchmarks.suites.quality import CONTESTS
from benchmarks.tables import Cells, mean, score_cell
from benchmarks.tuning import tune

STEPS = 400
ROWS = {name: CONTESTS[name] for name in ("TREC", "SST-2")}


def measure(runner: Runner, contest: Contest) -> Cells:
    theirs = contest.lora_runs(runner)
    yield "LoRA", contest.cell(theirs)
    for weights in ("int8", "int4"):
        call = {"task": contest.task, "estimator": "qrge2", "weights": weights, "steps": STEPS}
        runs = [runner.run(tune, **call, seed=seed) for seed in range(runner.seeds)]
        yield f"`qrge2` on {weights}", score_cell(runs, contest.metric)
        yield f"its time over LoRA's, on {weights}", f"{mean(runs, 'seconds') / mean(theirs, 'seconds'):.1f}"
