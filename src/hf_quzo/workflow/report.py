"""Scores as text."""

from typing import Any

from hf_quzo.workflow.console import clipped, duration, gibibytes

NAMES = {"accuracy": "accuracy", "macro_f1": "macro F1", "exact_match": "exact match", "f1": "F1", "loss": "loss"}

_CLASSES_SHOWN = 20


def report_run(results: dict[str, Any]) -> str:
    before, after = results["before"], results.get("tuned", results["after"])
    lines = [f"{'':<20}{'before':<26}after"]
    lines += [f"{NAMES[name]:<20}{_figure(before, name):<26}{_figure(after, name)}" for name in NAMES if name in after]
    cost = f"{duration(results['train_seconds'])} with {results['estimator']}"
    footer = f"{results['steps']} steps took {cost}. Peak memory was {gibibytes(results['peak_memory_bytes'])}."
    return "\n".join([*lines, *_details(after), "", verdict(results), footer])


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
    if name == "accuracy" and after["accuracy"] <= after["majority_baseline"]:
        return f"Tuning did not help enough: {change}, no better than always giving the commonest answer. {advice}"
    return f"Tuning helped: {change}."


def number(name: str, value: float) -> str:
    return f"{value:.3f}" if name == "loss" else f"{value:.1%}"


def _figure(metrics: dict[str, Any], name: str) -> str:
    bounds = [number(name, bound).rstrip("%") for bound in metrics.get(f"{name}_interval", [])]
    return number(name, metrics[name]) + (f" ({bounds[0]} to {bounds[1]})" if bounds else "")


def _details(metrics: dict[str, Any]) -> list[str]:
    lines = [f"{'majority baseline':<20}{metrics['majority_baseline']:.1%}"] if "majority_baseline" in metrics else []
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
