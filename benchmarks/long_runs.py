"""The paper's rule exactly, beside its rivals, for thousands of steps. Each has its rate searched on training rows."""

import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import Result, Suite, print_header, print_row
from matplotlib.figure import Figure
from rivals import RIVALS
from transformers import TrainerCallback, set_seed
from tuning import hold_out, job_for, scores, take_steps

from hf_quzo import DivergenceError
from hf_quzo.estimators import QRGE1, QRGE2, MeZO
from hf_quzo.tasks.scorers.scorer import on_device

MODEL = "EleutherAI/pythia-31m"
STEPS, SEARCH_SHARE, POINTS, SEARCH_ROWS = 2000, 0.2, 10, 300
RULES = {"qrge2": QRGE2, "qrge1": QRGE1, "mezo": MeZO}
GRIDS = ("int8", "int4")
FIRST_RATES = dict.fromkeys((*RULES, "float"), 1e-6) | {"ste": 1e-4}
MOST_RATES = 4
NAMES = {"ste": "straight-through", "float": "MeZO on float32"}


class Point(NamedTuple):
    step: int
    accuracy: float
    loss: float


def curve(
    device: str,
    method: str,
    weights: str,
    steps: int,
    rate: float,
    searching: bool = False,
    task: str = "trec",
    model: str = MODEL,
) -> Result:
    """The scores along one run, or when `searching` only at its end, on rows held out of the training rows."""
    set_seed(0)
    job = job_for(task, model, weights="int8" if method in RIVALS else weights, seed=0)
    if searching:
        hold_out(job, min(SEARCH_ROWS, len(job.train_rows) // 2))
    marks, points = {steps} if searching else {steps * point // POINTS for point in range(POINTS + 1)}, []
    batch = job.scorer.collate(job.held_out_rows)

    @torch.no_grad()
    def note(step: int, tuned: Any) -> None:
        if step in marks:
            accuracy = scores(job, tuned, job.held_out_rows)["accuracy"]
            points.append(Point(step, accuracy, float(job.scorer.loss(tuned, on_device(batch, tuned)))))

    if method in RIVALS:
        (tuned, step), done = RIVALS[method](model, weights, device, rate), iter(range(1, steps + 1))
        note(0, tuned)
        take_steps(lambda *arguments: (step(*arguments), note(next(done), tuned))[0], job, steps)
        return {"curve": points}

    class Noting(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            note(state.global_step, kwargs["model"])

        on_train_begin = on_step_end

    rule = {"estimator": RULES[method](normalized=False), "pending_rank": 0}
    with tempfile.TemporaryDirectory() as folder:
        config = job.config(folder, max_steps=steps, learning_rate=rate, save_strategy="no", **rule)
        trainer = job.trainer(job.load(), config, [Noting()])
        try:
            trainer.train()
        except DivergenceError:
            marks.add(trainer.state.global_step)
            note(trainer.state.global_step, trainer.model)
    return {"curve": points}


def best_rate(suite: Suite, method: str, weights: str, steps: int) -> float:
    """Walks from the first rate in half decades, for as long as the loss at the end of a shorter run falls."""
    run = {"method": method, "weights": weights, "steps": max(1, int(steps * SEARCH_SHARE)), "searching": True}
    losses: dict[int, float] = {}

    def rate(place: int) -> float:
        return float(f"{FIRST_RATES[method] * 10 ** (place / 2):.0e}")

    best = 0
    while len(losses) < MOST_RATES and (untried := [at for at in (best, best - 1, best + 1) if at not in losses]):
        end = Point(*suite.run("long_runs.curve", rate=rate(untried[0]), **run)["curve"][-1])
        losses[untried[0]] = end.loss if end.step == run["steps"] and math.isfinite(end.loss) else math.inf
        best = min(losses, key=losses.__getitem__)
    return rate(best)


def compare(suite: Suite, steps: int) -> None:
    cells = [(method, weights) for weights in GRIDS for method in (*RULES, "ste")] + [("float", "float32")]

    def measure(cell: tuple[str, str]) -> tuple[float, list[Point]]:
        method, weights = cell
        rate = best_rate(suite, method, weights, steps)
        run = suite.run("long_runs.curve", method=method, weights=weights, steps=steps, rate=rate)
        return rate, [Point(*point) for point in run["curve"]]

    with ThreadPoolExecutor(suite.options.jobs) as pool:
        found = dict(zip(cells, pool.map(measure, cells), strict=True))
    print_header(f"TREC, {steps} steps", "weights", "rate", "accuracy", "loss")
    for (method, weights), (rate, (first, *_, last)) in found.items():
        name = NAMES.get(method, method) + f", diverged at step {last.step}" * (last.step < steps)
        changes = f"{100 * first.accuracy:.1f} to {100 * last.accuracy:.1f}", f"{first.loss:.2f} to {last.loss:.2f}"
        print_row(name, weights, f"{rate:.0e}", *changes)
    plot({cell: points for cell, (_, points) in found.items()}, suite.options.results / "long_runs.png")


def plot(curves: dict[tuple[str, str], list[Point]], path: Path) -> None:
    """A column for each grid. A run on float weights is drawn in all of them."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, len(GRIDS), sharex=True, sharey="row")
    for grid, (above, below) in zip(GRIDS, panels.T, strict=True):
        for (method, weights), points in curves.items():
            if weights == grid or weights not in GRIDS:
                steps, accuracies, losses = zip(*points, strict=True)
                above.plot(steps, accuracies, marker=".", label=NAMES.get(method, method))
                below.plot(steps, losses, marker=".")
        above.set(title=grid, ylim=(0, 1))
        below.set(xlabel="step")
    for axes, label in zip(panels[:, 0], ("validation accuracy", "validation loss"), strict=True):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
    print(f"\nThe curves are in {path}")
