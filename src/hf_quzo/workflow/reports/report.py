"""Scores as text."""

import math
from pathlib import Path
from typing import Any

from hf_quzo.wording import counted
from hf_quzo.workflow.console import clipped, duration, gibibytes
from hf_quzo.workflow.files.output import PLOT_FILE, REPLIES_FILE, RESULTS_FILE, SET_ASIDE_FOLDER

SHARES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "exact_match": "exact match",
    "f1": "F1",
    "micro_f1": "micro F1",
    "valid_json": "valid JSON",
    "field_f1": "F1 over fields",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "good_above_bad": "good above bad",
}
AMOUNTS = {
    "loss": "loss",
    "reward": "reward",
    "mean_absolute_error": "mean error",
    "root_mean_square_error": "RMS error",
    "correlation": "correlation",
}
NAMES = SHARES | AMOUNTS

_CLASSES_SHOWN = 20
_MUCH_FORGOTTEN = 0.5  # nats a token, at which each is about 40% less likely
_FEW_ANSWERS_KEPT = 0.75
_ADVICE = "Check the examples with --dry_run, then try more steps, more rows or a larger model."


def report_run(results: dict[str, Any], folder: Path) -> str:
    lines = [f"{name:<20}{before:<26}{after}" for name, before, after in score_table(results)]
    lines += _details(tuned_scores(results))
    cost = f"{duration(results['train_seconds'])} with {results['estimator']}"
    lines += ["", *findings(results, advice=True)]
    lines.append(f"{results['steps']} steps took {cost}. Peak memory was {gibibytes(results['peak_memory_bytes'])}.")
    if REPLIES_FILE in results["local_files"]:
        lines.append(f"All replies, before and after, are in {folder / REPLIES_FILE}, which is never pushed.")
    if results["kept"] == "untuned":
        lines.append(f"The tuned model was set aside in {folder / SET_ASIDE_FOLDER}")
    lines.append(f"The {results['kept']} model, {RESULTS_FILE} and {PLOT_FILE} are in {folder}")
    return "\n".join(lines)


def report_scores(metrics: dict[str, Any]) -> str:
    lines = [f"{NAMES[name]:<20}{figure(metrics, name)}" for name in NAMES if name in metrics]
    return "\n".join(lines + _details(metrics))


def tuned_scores(results: dict[str, Any]) -> dict[str, Any]:
    """Those of the tuned model, whether or not it was kept."""
    return results.get("tuned", results["after"])


def score_table(results: dict[str, Any]) -> list[tuple[str, str, str]]:
    """With its header."""
    tuned = tuned_scores(results)
    rows = [(NAMES[name], figure(results["before"], name), figure(tuned, name)) for name in NAMES if name in tuned]
    return [("", "untuned", "tuned"), *rows]


def rows_note(results: dict[str, Any]) -> str:
    return f"On {results['after']['rows']:,} held-out rows, with 95% intervals."


def findings(results: dict[str, Any], *, advice: bool = False) -> list[str]:
    """What was learnt and what was kept, in sentences. The advice is for the one who ran it."""
    lines = [verdict(results, advice=advice)]
    if "ordinary" in results:
        lines.append(_ordinary_answers(results["ordinary"], advice))
    elif "general_loss" in results:
        lines.append(_general_text(results["general_loss"], advice))
    if 0 < results["kept_step"] < results["steps"]:
        lines.append(f"The model is that of step {results['kept_step']}, since later steps did more harm than good.")
    return lines


def verdict(results: dict[str, Any], *, advice: bool = True) -> str:
    name = results["comparison"]["metric"]
    tuned = tuned_scores(results)
    change = f"{NAMES[name]} went from {number(name, results['before'][name])} to {number(name, tuned[name])}"
    baseline = majority_baseline(tuned, name)
    if results.get("kept") == "untuned":
        line = f"Tuning did not help: {change}, so the untuned model was kept."
    elif results["comparison"]["verdict"] == "unclear":
        line = f"Tuning did not help measurably: {change}, which could be chance on {counted(tuned['rows'], 'row')}."
    elif tuned[name] >= tuned.get("median_baseline", math.inf):
        line = f"Tuning did not help enough: {change}, no better than always giving the median."
    elif baseline is not None and tuned[name] <= baseline + 1e-9:
        line = f"Tuning did not help enough: {change}, no better than always giving the commonest answer."
    else:
        return f"Tuning helped: {change}."
    return f"{line} {_ADVICE}" if advice else line


def majority_baseline(metrics: dict[str, Any], name: str) -> float | None:
    """What always giving the commonest answer scores by that metric."""
    if "majority_baseline" not in metrics:
        return None
    share = metrics["majority_baseline"]
    if name != "macro_f1":
        return share
    classes = sum(row["rows"] > 0 for row in metrics["per_class"].values())
    return 2 * share / (1 + share) / classes


def _ordinary_answers(ordinary: dict[str, Any], advice: bool) -> str:
    kept = round(ordinary["answers_kept"] * ordinary["prompts"])
    line = (
        f"On ordinary prompts, the tuned model kept {kept} of {ordinary['prompts']} answers: "
        f"{figure(ordinary, 'answers_kept')}. Its divergence from the untuned model is "
        f"{ordinary['divergence']:.3f} nats a token."
    )
    if ordinary["answers_kept"] >= _FEW_ANSWERS_KEPT:
        return line
    return f"{line} {_warning('raise --anchor_weight or tune for fewer steps', advice)}"


def _general_text(loss: dict[str, float], advice: bool) -> str:
    line = f"On general text the loss went from {loss['before']:.2f} to {loss['after']:.2f}."
    if loss["after"] - loss["before"] <= _MUCH_FORGOTTEN:
        return line
    return f"{line} {_warning('tune for fewer steps', advice)}"


def _warning(remedy: str, advice: bool) -> str:
    warning = "Warning: the tuned model has forgotten much."
    return f"{warning} If it must still do other things, {remedy}." if advice else warning


def number(name: str, value: float) -> str:
    return f"{value:.3f}" if name in AMOUNTS else f"{value:.1%}"


def figure(metrics: dict[str, Any], name: str) -> str:
    """A score, with its interval if it has one."""
    interval = metrics.get(f"{name}_interval")
    if not interval:
        return number(name, metrics[name])
    low, high = (number(name, bound).rstrip("%") for bound in interval)
    return f"{number(name, metrics[name])} ({low} to {high})"


def _details(metrics: dict[str, Any]) -> list[str]:
    lines = []
    if "majority_baseline" in metrics:
        lines.append(f"{'majority baseline':<20}{metrics['majority_baseline']:.1%}")
    if "median_baseline" in metrics:
        lines.append(f"{'median baseline':<20}{metrics['median_baseline']:.3f}")
    lines.append(f"On {counted(metrics['rows'], 'row')}, with 95% intervals.")
    return lines + _class_table(list(metrics.get("per_class", {}).items()))


def _class_table(classes: list[tuple[str, dict[str, Any]]]) -> list[str]:
    if not classes:
        return []
    title = "class"
    if len(classes) > _CLASSES_SHOWN:
        title = f"weakest {_CLASSES_SHOWN} classes"
        classes = sorted(classes, key=lambda item: (not item[1]["rows"], item[1]["f1"]))[:_CLASSES_SHOWN]
    width = min(40, max(len(title), *(len(label) for label, _ in classes)))
    lines = ["", f"{title:<{width}}  precision  recall      F1   rows"]
    for label, row in classes:
        figures = f"{row['precision']:>9.1%} {row['recall']:>7.1%} {row['f1']:>7.1%} {row['rows']:>6,}"
        lines.append(f"{clipped(label, 40):<{width}}  {figures}")
    return lines
