"""The paper's rule exactly, beside its rivals, for thousands of steps. Each has its rate searched on training rows."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import set_seed

from benchmarks.rivals import RIVALS, schedule
from benchmarks.runner import Result, Runner
from benchmarks.tables import Cells
from benchmarks.tuning import AfterEachStep, hold_out, job_for, score, take_step
from hf_quzo import DivergenceError
from hf_quzo.estimators import QRGE1, QRGE2, Estimator, MeZO
from hf_quzo.tasks.scorers.scorer import on_device

MODEL = "EleutherAI/pythia-31m"
STEPS = 2000
SEARCH_STEPS = 400
POINTS = 10
SEARCH_ROWS = 300
MOST_RATES = 4
CARRIED = "qrge2 with error feedback"
EXACT_RULES = {"qrge2": QRGE2, "qrge1": QRGE1, "mezo": MeZO}
RULES: dict[str, Callable[[], Estimator]] = {
    name: partial(rule, normalized=False) for name, rule in EXACT_RULES.items()
}
RULES[CARRIED] = partial(QRGE2, normalized=False, error_feedback=True)
CARRIED_RATE = 1e-6  # the one that the search finds on int8
GRIDS = ("int8", "int4")
ROWS = {f"{method}, {grid}": (method, grid) for grid in GRIDS for method in (*EXACT_RULES, "straight-through")}
ROWS[f"{CARRIED}, int4"] = (CARRIED, "int4")
ROWS["MeZO, float32"] = ("float MeZO", "float32")


class Point(NamedTuple):
    step: int
    accuracy: float
    loss: float


def measure(runner: Runner, row: tuple[str, str]) -> Cells:
    method, weights = row
    rate = CARRIED_RATE if method == CARRIED else best_rate(runner, method, weights)
    yield "rate", f"{rate:.0e}"
    points = runner.run(curve, method=method, weights=weights, steps=STEPS, rate=rate)["curve"]
    first = Point(*points[0])
    last = Point(*points[-1])
    ending = f", diverged at step {last.step}" if last.step < STEPS else ""
    yield "accuracy", f"{100 * first.accuracy:.1f} to {100 * last.accuracy:.1f}{ending}"
    yield "loss", f"{first.loss:.2f} to {last.loss:.2f}"
    add_to_plot(Path(runner.path("long_runs.png")), method, weights, points)


def best_rate(runner: Runner, method: str, weights: str) -> float:
    """Walks from a first rate in half decades, for as long as the loss at the end of a shorter run falls."""
    first = 1e-4 if method == "straight-through" else 1e-6
    losses: dict[int, float] = {}

    def rate(place: int) -> float:
        return float(f"{first * 10 ** (place / 2):.0e}")

    best = 0
    while len(losses) < MOST_RATES:
        untried = [place for place in (best, best - 1, best + 1) if place not in losses]
        if not untried:
            break
        run = runner.run(
            curve, method=method, weights=weights, steps=SEARCH_STEPS, rate=rate(untried[0]), searching=True
        )
        end = Point(*run["curve"][-1])
        losses[untried[0]] = end.loss if end.step == SEARCH_STEPS and math.isfinite(end.loss) else math.inf
        best = min(losses, key=losses.__getitem__)
    return rate(best)


def curve(
    method: str, weights: str, steps: int, rate: float, searching: bool = False, task: str = "trec", model: str = MODEL
) -> Result:
    """The scores along one run, or when `searching` only at its end, on rows held out of the training rows."""
    set_seed(0)
    job = job_for(task, model, weights=weights if method in RULES else "int8")
    if searching:
        hold_out(job, SEARCH_ROWS)
    marks = {steps} if searching else {steps * point // POINTS for point in range(POINTS + 1)}
    batch = job.scorer.collate(job.held_out_rows)
    points = []

    @torch.no_grad()
    def note(step: int, tuned: Any) -> None:
        if step in marks:
            accuracy = score(job, tuned)["accuracy"]
            points.append(Point(step, accuracy, float(job.scorer.loss(tuned, on_device(batch, tuned)))))

    if method in RIVALS:
        tuned, step = RIVALS[method](model, weights, rate)
        note(0, tuned)
        for done, (rows, share) in enumerate(schedule(job.train_rows, steps), 1):
            take_step(job, tuned, step, rows, share)
            note(done, tuned)
        return {"curve": points}

    rule = RULES[method]()
    with TemporaryDirectory() as folder:
        config = job.config(folder, max_steps=steps, learning_rate=rate, estimator=rule, pending_rank=0)
        trainer = job.trainer(job.load(), config, [AfterEachStep(note)])
        note(0, trainer.model)
        try:
            trainer.train()
        except DivergenceError:
            marks.add(trainer.state.global_step)
            note(trainer.state.global_step, trainer.model)
    return {"curve": points}


def add_to_plot(path: Path, method: str, weights: str, points: list[Point]) -> None:
    """The plot has a column for each grid, and a run on float weights is drawn in both. Its curves lie beside it."""
    stored = path.with_suffix(".json")
    curves = json.loads(stored.read_text()) if stored.exists() else {grid: {} for grid in GRIDS}
    for grid in [weights] if weights in GRIDS else GRIDS:
        curves[grid][method] = points
    stored.write_text(json.dumps(curves))

    figure = Figure(figsize=(9, 6), layout="constrained")
    accuracy_panels, loss_panels = figure.subplots(2, len(GRIDS), sharex=True, sharey="row")
    for grid, above, below in zip(GRIDS, accuracy_panels, loss_panels, strict=True):
        for label, drawn in curves[grid].items():
            steps, accuracies, losses = zip(*drawn, strict=True)
            above.plot(steps, accuracies, marker=".", label=label)
            below.plot(steps, losses, marker=".")
        above.set(title=grid, ylim=(0, 1))
        below.set(xlabel="step")
    accuracy_panels[0].set(ylabel="validation accuracy")
    loss_panels[0].set(ylabel="validation loss", ylim=(0, None))
    figure.legend(*accuracy_panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
