"""The paper's rule exactly, beside its rivals, at the paper's length. Each has its rate searched on training rows."""

import tempfile
from pathlib import Path
from typing import Any

from harness import SMALL, Result, Suite, print_header, print_row, summary
from matplotlib.figure import Figure
from rivals import straight_through
from transformers import TrainerCallback, set_seed
from tuning import hold_out, job_for, scores, take_steps

from hf_quzo import DivergenceError
from hf_quzo.estimators import QRGE1, QRGE2, MeZO

STEPS, SEARCH_SHARE, POINTS, SEARCH_ROWS = 4000, 0.25, 10, 300
RULES = {"qrge2": QRGE2, "qrge1": QRGE1, "mezo": MeZO}
RATES = dict.fromkeys(RULES, (1e-6, 1e-5, 1e-4)) | {"ste": (1e-5, 1e-4, 1e-3)}
FURTHER_RATES = 2  # tried beyond an end of those, while the best is at that end


def curve(
    device: str,
    method: str,
    weights: str,
    steps: int,
    rate: float,
    searching: bool = False,
    task: str = "trec",
    model: str = SMALL,
) -> Result:
    """The accuracy along one run, or when `searching` only at its end, on rows held out of the training rows."""
    set_seed(0)
    job = job_for(task, model, weights=weights, seed=0)
    if searching:
        hold_out(job, min(SEARCH_ROWS, len(job.train_rows) // 2))
    marks, points = {steps} if searching else {steps * point // POINTS for point in range(POINTS + 1)}, []

    def note(step: int, tuned: Any) -> None:
        if step in marks:
            points.append((step, scores(job, tuned, job.held_out_rows)["accuracy"]))

    if method == "ste":
        (tuned, step), done = straight_through(model, weights, device, rate), iter(range(1, steps + 1))
        note(0, tuned)
        take_steps(lambda *arguments: (step(*arguments), note(next(done), tuned))[0], job, steps)
        return {"curve": points, "accuracy": points[-1][1], "diverged": False}

    class Noting(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            note(state.global_step, kwargs["model"])

        on_train_begin = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        rule = {"estimator": RULES[method](normalized=False), "pending_rank": 0, "learning_rate": rate}
        trainer = job.trainer(job.load(), job.config(folder, max_steps=steps, save_strategy="no", **rule), [Noting()])
        try:
            trainer.train()
        except DivergenceError:
            marks.add(trainer.state.global_step)
            note(trainer.state.global_step, trainer.model)
    return {"curve": points, "accuracy": points[-1][1], "diverged": trainer.state.global_step < steps}


def best_rate(suite: Suite, method: str, weights: str, steps: int) -> float:
    def accuracies(rates: list[float]) -> dict[float, float]:
        run = {"method": method, "weights": weights, "steps": max(1, int(steps * SEARCH_SHARE)), "searching": True}
        runs = suite.run_all("long_runs.curve", [run | {"rate": rate} for rate in rates])
        return {rate: 0 if run["diverged"] else run["accuracy"] for rate, run in zip(rates, runs, strict=True)}

    found = accuracies(list(RATES[method]))
    for _ in range(FURTHER_RATES):
        if (best := max(found, key=found.__getitem__)) in (min(found), max(found)):
            found |= accuracies([float(f"{best * (10 if best == max(found) else 0.1):.0e}")])
    return max(found, key=found.__getitem__)


def compare(suite: Suite, steps: int) -> None:
    curves: dict[str, dict[str, Result]] = {"int8": {}, "int4": {}}
    print_header(f"TREC, {steps} steps", *curves)
    for method in RATES:
        cells = []
        for weights, runs in curves.items():
            rate = best_rate(suite, method, weights, steps)
            run = runs[method] = suite.run("long_runs.curve", method=method, weights=weights, steps=steps, rate=rate)
            cells.append(f"{summary([run], 'accuracy')} at {rate:g}" + ", diverged" * run["diverged"])
        print_row(method, *cells)
    plot(curves, suite.options.results / "long_runs.png")


def plot(curves: dict[str, dict[str, Result]], path: Path) -> None:
    figure = Figure(figsize=(5 * len(curves), 4), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (weights, runs) in zip(panels, curves.items(), strict=True):
        for method, run in runs.items():
            axes.plot(*zip(*run["curve"], strict=True), marker=".", label=method)
        axes.set(title=weights, xlabel="step", ylim=(0, 1))
    panels[0].set_ylabel("validation accuracy")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"\nThe curves are in {path}")
