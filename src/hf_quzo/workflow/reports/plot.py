"""The picture of a run: its learning curve, what was learnt and kept and, for classes, the confusion matrix."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hf_quzo.wording import counted
from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.reports.report import AMOUNTS, NAMES, majority_baseline, number, tuned_scores

_BLUE = "#1f6fb2"
_GREY = "#a0a7ae"
_MAX_NAMED_CLASSES = 80
_MAX_COUNTED_CLASSES = 15


def plot_run(results: dict[str, Any], log_history: list[dict[str, Any]], path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # labels in a script that the font lacks
        draw_run(results, log_history).savefig(path, dpi=110)


def draw_run(results: dict[str, Any], log_history: list[dict[str, Any]]) -> Figure:
    saved = results["after"]
    classes = len(saved.get("confusion", []))
    height = float(np.clip(0.15 * classes + 2, 4.5, 13))
    widths = {"curve": 5.5, "learnt": 2.8}
    if "ordinary" in results:
        widths["kept"] = 2.8
    if classes:
        widths["confusion"] = height + 0.5
    # A Figure of our own needs no display, and leaves the caller's pyplot alone.
    figure = Figure(figsize=(sum(widths.values()), height), layout="constrained")
    axes = dict(zip(widths, figure.subplots(1, len(widths), width_ratios=list(widths.values())), strict=True))
    figure.suptitle(_title(results))
    _learning_curve(axes["curve"], log_history)
    _scores(axes["learnt"], results)
    if "ordinary" in results:
        _ordinary_answers(axes["kept"], results["ordinary"])
    if classes:
        _confusion(axes["confusion"], np.array(saved["confusion"]), list(saved["per_class"]), results["kept"])
    return figure


def _title(results: dict[str, Any]) -> str:
    if results["kept"] == "untuned":
        return "The untuned model was kept, since tuning made it worse"
    return f"The tuned model was kept, from step {results['kept_step']} of {results['steps']}"


def _learning_curve(axes: Axes, log_history: list[dict[str, Any]]) -> None:
    points = [(entry["step"], entry["loss"]) for entry in log_history if "loss" in entry]
    steps, losses = np.array(points, dtype=float).reshape(-1, 2).T
    window = max(1, len(losses) // 12)
    means = [losses[max(0, end - window) : end].mean() for end in range(1, len(losses) + 1)]
    axes.plot(steps, losses, ".", color=_GREY, markersize=4, label="each batch")
    axes.plot(steps, means, color=_BLUE, label="running mean")
    axes.set(title="Training loss", xlabel="step", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _scores(axes: Axes, results: dict[str, Any]) -> None:
    name = results["comparison"]["metric"]
    tuned = tuned_scores(results)
    _bar(axes, "untuned", results["before"], name, _GREY)
    _bar(axes, "tuned", tuned, name, _BLUE)
    caption = counted(tuned["rows"], "row")
    if (baseline := majority_baseline(tuned, name)) is not None:
        axes.axhline(baseline, color="black", linestyle=":", linewidth=1)
        caption += f"; dotted: majority, {baseline:.0%}"
    axes.set(title=f"Learnt: held-out {NAMES[name]}", xlabel=caption)


def _ordinary_answers(axes: Axes, ordinary: dict[str, Any]) -> None:
    _bar(axes, "tuned", ordinary, "answers_kept", _BLUE)
    caption = f"{ordinary['prompts']} prompts; divergence {ordinary['divergence']:.3f}"
    axes.set(title="Kept: ordinary answers", xlabel=caption, xlim=(-0.9, 0.9))


def _bar(axes: Axes, label: str, metrics: dict[str, Any], name: str, colour: str) -> None:
    value = metrics[name]
    errors = None
    if interval := metrics[f"{name}_interval"]:
        errors = [[max(value - interval[0], 0)], [max(interval[1] - value, 0)]]
    axes.bar(f"{label}\n{number(name, value)}", value, yerr=errors, color=colour, capsize=4)
    if name not in AMOUNTS:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


def _confusion(axes: Axes, counts: np.ndarray, labels: list[str], model: str) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title=f"Held-out rows, by the {model} model", xlabel="predicted", ylabel="true")
    if len(labels) <= _MAX_NAMED_CLASSES:
        few = len(labels) <= _MAX_COUNTED_CLASSES
        names = [clipped(label, 28) for label in labels]
        style: dict[str, Any] = {"fontsize": 9 if few else 7, "parse_math": False}  # "$" in a label is text
        axes.set_xticks(range(len(names)), names, rotation=45 if few else 90, ha="right" if few else "center", **style)
        axes.set_yticks(range(len(names)), names, **style)
    if len(labels) <= _MAX_COUNTED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=9)
