"""What we learn in up to twice the best LoRA's time, and what `backprop` learns in LoRA's time."""

from dataclasses import dataclass
from typing import Any

from benchmarks.contest import Contest, LoRA, quickest_base
from benchmarks.llama_cpp import gguf_of
from benchmarks.runner import SMALL, Runner
from benchmarks.tables import Cells, mean, score_cell
from benchmarks.tuning import tune, untuned

CONTESTS = {
    "Alpaca, loss": Contest("alpaca", "loss", 20, LoRA(3e-3, 1.0, 12), held_out=32, most_steps=19),
    "snips_json, exact match": Contest(
        "snips_json", "exact_match", 250, LoRA(1e-2, 0.5, 250), held_out=100, most_steps=250
    ),
    "SQuAD, exact match": Contest("squad", "exact_match", 30, LoRA(1e-3, 1.0, 18), held_out=64),
    "e2e, loss": Contest("e2e", "loss", 40, LoRA(1e-2, 0.5, 40), held_out=64),
    "ARC-Easy": Contest("arc_easy", "accuracy", 30, LoRA(1e-3, 0.5, 30), rows=500),
    "CommonsenseQA": Contest("commonsense_qa", "accuracy", 30, LoRA(1e-3, 0.5, 30), rows=500),
    "preferences": Contest("preference", "accuracy", 30, LoRA(1e-2, 0.5, 30), rows=200, held_out=100),
    "plain text, loss": Contest("text", "loss", 20, LoRA(1e-2, 0.5, 20), rows=32, held_out=32),
    "regression, mean error": Contest("regression", "mean_absolute_error", 30, held_out=100),
    "several labels, F1": Contest("multi_label", "f1", 30, held_out=100),
    "TREC": Contest("trec", "accuracy", 100, LoRA(3e-3, 0.25, 98), held_out=400),
    "SST-2": Contest("sst2", "accuracy", 50, LoRA(1e-3, 1.0, 32), held_out=400),
    "banking77": Contest("banking77", "accuracy", 100, LoRA(3e-3, 0.25, 150), rows=500, held_out=100),
    "Financial PhraseBank, balanced": Contest("financial_phrasebank", "balanced_accuracy", 40, LoRA(1e-2, 0.5, 40)),
}
ALSO_ON = {
    "Q4_K_M": ("Alpaca, loss", "snips_json, exact match", "e2e, loss", "ARC-Easy", "TREC"),
    "int4": ("TREC", "Financial PhraseBank, balanced"),
}
MOST_STEPS_OVER_LORA = 8
LORA_SETTINGS = "LoRA's base, rate and depth"
# For each column, the estimator and its time over LoRA's.
METHODS = {"hf_quzo": ("auto", 2), "`backprop`": ("backprop", 1)}


@dataclass(frozen=True)
class Row:
    name: str  # of the int8 row, whose LoRA it shares
    contest: Contest
    weights: str = "int8"  # ours, or the type of a GGUF file


ROWS = {name: Row(name, contest) for name, contest in CONTESTS.items()}
ROWS |= {
    f"{name}, {weights}": Row(name, CONTESTS[name], weights) for weights, names in ALSO_ON.items() for name in names
}


def measure(runner: Runner, row: Row) -> Cells:
    contest = row.contest
    metric = contest.metric
    ours: dict[str, Any] = {"task": contest.task}
    if row.weights.startswith("int"):
        ours["weights"] = row.weights
    else:
        ours["model"] = gguf_of(runner, SMALL, row.weights)

    stored = runner.stored.get(row.name, {})
    if "LoRA" in stored:
        theirs = [contest.read_cell(stored["LoRA"])]
        yield LORA_SETTINGS, stored[LORA_SETTINGS]
        yield "LoRA", stored["LoRA"]
    else:
        lora = contest.best_lora(runner)
        theirs = contest.lora_runs(runner)
        yield LORA_SETTINGS, f"{quickest_base(runner)}, {lora.rate:g}, {lora.depth:g}"
        yield "LoRA", contest.cell(theirs)
    before = runner.run_once(untuned, **ours, rows=contest.rows)
    yield "untuned", score_cell([before], metric)

    # LoRA does not start from coarse weights, so its gain is counted from the int8 model's score.
    their_start = runner.run_once(untuned, task=contest.task, weights="int8", rows=contest.rows)
    their_gain = mean(theirs, metric) - their_start[metric]
    for column, (estimator, time_ratio) in METHODS.items():
        steps = min(contest.most_steps, MOST_STEPS_OVER_LORA * int(mean(theirs, "steps")))
        seconds = round(time_ratio * mean(theirs, "seconds"))
        call = ours | {"estimator": estimator, "steps": steps, "seconds": seconds, "rows": contest.rows}
        runs = [runner.run(tune, **call, seed=seed) for seed in range(runner.seeds)]
        gain = mean(runs, metric) - before[metric]
        share = f"{gain / their_gain:.0%}" if their_gain else "no gain to compare with"
        yield column, f"{contest.cell(runs)}: {share}"
