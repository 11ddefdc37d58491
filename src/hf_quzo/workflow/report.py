"""Scores as text."""

import math
from collections.abc import Sequence
from typing import Any

from hf_quzo.tasks import Example
from hf_quzo.workflow.console import clipped, duration, gibibytes

NAMES = {
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "exact_match": "exact match",
    "f1": "F1",
    "micro_f1": "micro F1",
    "valid_json": "valid JSON",
    "field_f1": "F1 over fields",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
}
AMOUNTS = {
    "loss": "loss",
    "mean_absolute_error": "mean error",
    "root_mean_square_error": "RMS error",
    "correlation": "correlation",
}
NAMES |= AMOUNTS

_CLASSES_SHOWN = 20
_MUCH_FORGOTTEN = 0.5  # nats a token, at which each is about 40% less likely


def report_run(results: dict[str, Any]) -> str:
    before, after = results["before"], results.get("tuned", results["after"])
    lines = [f"{'':<20}{'before':<26}after"]
    lines += [f"{NAMES[name]:<20}{_figure(before, name):<26}{_figure(after, name)}" for name in NAMES if name in after]
    cost = f"{duration(results['train_seconds'])} with {results['estimator']}"
    footer = f"{results['steps']} steps took {cost}. Peak memory was {gibibytes(results['peak_memory_bytes'])}."
    notes = [*_earlier_state(results), *_forgetting(results)]
    return "\n".join([*lines, *_details(after), "", verdict(results), *notes, footer])


def report_scores(metrics: dict[str, Any]) -> str:
    lines = [f"{NAMES[name]:<20}{_figure(metrics, name)}" for name in NAMES if name in metrics]
    return "\n".join(lines + _details(metrics))


def verdict(results: dict[str, Any]) -> str:
    name, after = results["comparison"]["metric"], results.get("tuned", results["after"])
    old, new = number(name, results["before"][name]), number(name, after[name])
    change = f"{NAMES[name]} went from {old} to {new}"
    advice = "Check the examples with --dry_run, then try more steps, more rows or a larger model."
    if results.get("kept") == "untuned":
        return f"Tuning did not help: {change}, so the untuned model was kept. {advice}"
    if results["comparison"]["verdict"] == "unclear":
        return f"Tuning did not help measurably: {change}, which could be chance on {after['rows']:,} rows. {advice}"
    if after[name] >= after.get("median_baseline", math.inf):
        return f"Tuning did not help enough: {change}, no better than always giving the median. {advice}"
    if after[name] <= after.get("majority_baseline", -math.inf):
        return f"Tuning did not help enough: {change}, no better than always giving the commonest answer. {advice}"
    return f"Tuning helped: {change}."


def report_answers(examples: Sequence[Example], before: Sequence[str], after: Sequence[str]) -> str:
    """The first held-out rows. They are not stored, since results.json may be published."""
    lines = []
    for example, old, new in zip(examples, before, after, strict=False):
        texts = {"Prompt": example.prompt.values[-1], "Right": example.answer, "Before": old, "After": new}
        lines += ["", *(f"{title:<10}{clipped(' '.join(text.split()), 200)}" for title, text in texts.items())]
    return "\n".join(lines)


def _earlier_state(results: dict[str, Any]) -> list[str]:
    if not 0 < (step := results.get("kept_step", 0)) < results["steps"]:
        return []
    return [f"The model is that of step {step}, since later steps did harm on the held-out rows."]


def _forgetting(results: dict[str, Any]) -> list[str]:
    if "general_loss" not in results:
        return []
    before, after = results["general_loss"]["before"], results["general_loss"]["after"]
    line = f"On general text the loss went from {before:.2f} to {after:.2f}."
    warning = " Warning: the model has forgotten much. If it must still do other things, tune for fewer steps."
    return [line + warning * (after - before > _MUCH_FORGOTTEN)]


def number(name: str, value: float) -> str:
    return f"{value:.3f}" if name in AMOUNTS else f"{value:.1%}"


def _figure(metrics: dict[str, Any], name: str) -> str:
    bounds = [number(name, bound).rstrip("%") for bound in metrics.get(f"{name}_interval", [])]
    return number(name, metrics[name]) + (f" ({bounds[0]} to {bounds[1]})" if bounds else "")


def _details(metrics: dict[str, Any]) -> list[str]:
    lines = [f"{'majority baseline':<20}{metrics['majority_baseline']:.1%}"] if "majority_baseline" in metrics else []
    lines += [f"{'median baseline':<20}{metrics['median_baseline']:.3f}"] if "median_baseline" in metrics else []
    lines.append(f"On {metrics['rows']:,} rows, with 95% intervals.")
    classes = list(metrics.get("per_class", {}).items())
    if not classes:
        return lines
    title = "class"
    if len(classes) > _CLASSES_SHOWN:
        title = f"weakest {_CLASSES_SHOWN} classes"
        classes = sorted(classes, key=lambda item: (not item[1]["rows"], item[1]["f1"]))[:_CLASSES_SHOWN]
    width = min(40, max(len(title), *(len(label) for label, _ in classes)))
    lines += ["", f"{title:<{width}}  precision  recall      F1   rows"]
    for label, row in classes:
        figures = f"{row['precision']:>9.1%} {row['recall']:>7.1%} {row['f1']:>7.1%} {row['rows']:>6,}"
        lines.append(f"{clipped(label, 40):<{width}}  {figures}")
    return lines
