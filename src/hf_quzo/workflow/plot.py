"""The picture of a run: its learning curve, its scores and, for classes, the confusion matrix."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from hf_quzo.workflow.console import clipped
from hf_quzo.workflow.report import AMOUNTS, NAMES, number

_BLUE, _GREY = "#1f6fb2", "#a0a7ae"
_MAX_NAMED_CLASSES = 80
_MAX_COUNTED_CLASSES = 15


def plot_run(results: dict[str, Any], log_history: list[dict[str, Any]], path: Path) -> None:
    after = results["after"]
    classes = len(after.get("confusion", []))
    height = float(np.clip(0.15 * classes + 2, 4.5, 13))
    widths = [5.5, 2.5, height + 0.5] if classes else [5.5, 2.5]
    # A Figure of our own needs no display, and leaves the caller's pyplot alone.
    figure = Figure(figsize=(sum(widths), height), layout="constrained")
    axes = figure.subplots(1, len(widths), width_ratios=widths)
    _learning_curve(axes[0], log_history)
    _scores(axes[1], results)
    if classes:
        _confusion(axes[2], np.array(after["confusion"]), list(after["per_class"]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # labels in a script that the font lacks
        figure.savefig(path, dpi=110)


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
    for stage, colour in (("before", _GREY), ("after", _BLUE)):
        value, (low, high) = results[stage][name], results[stage][f"{name}_interval"]
        errors = [[max(value - low, 0)], [max(high - value, 0)]]
        axes.bar(f"{stage}\n{number(name, value)}", value, yerr=errors, color=colour, capsize=4)
    if (baseline := results["after"].get("majority_baseline")) is not None:
        axes.axhline(baseline, color="black", linestyle=":", linewidth=1)
        axes.set_xlabel(f"dotted: majority, {baseline:.0%}")
    if name not in AMOUNTS:
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(f"Held-out {NAMES[name]}")
    axes.spines[["top", "right"]].set_visible(False)


def _confusion(axes: Axes, counts: np.ndarray, labels: list[str]) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(title="Held-out rows after tuning", xlabel="predicted", ylabel="true")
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
