"""CBP-Tuning on a task that stage 1 never saw, beside BBT, as balanced accuracy on validation rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.prompting import calibration_alone, stage_one, stage_two, validated
from benchmarks.runner import SMALL, Result, Runner
from benchmarks.tables import Cells, score_cell


@dataclass(frozen=True)
class Domain:
    held_out: str
    tasks: tuple[str, ...]  # of stage 1
    steps: int  # of stage 1
    model: str = SMALL
    bbt_step_sizes: tuple[float, ...] = (1.0,)  # its paper's, and more where our own settings were chosen
    has_classes: bool = True
    pool_fits: bool = True  # the texts of stage 1's tasks can fill the held-out task's template


FINANCE = Domain("financial_phrasebank", ("fiqa_sa", "fomc"), 72, bbt_step_sizes=(1.0, 0.3, 3.0))
DOMAINS = {
    "Financial PhraseBank": FINANCE,
    "CommonsenseQA": Domain("commonsense_qa", ("arc_easy", "piqa", "copa"), 100, has_classes=False),
    "medical question pairs, SmolLM2-1.7B": Domain(
        "medical_questions_pairs",
        ("medmcqa", "mmlu_medical", "pubmedqa"),
        48,
        "HuggingFaceTB/SmolLM2-1.7B",
        pool_fits=False,
    ),
}
DEFAULT_BUDGET = {"budget": 600, "batch_size": 32}
SMALL_BUDGET = {"budget": 100, "batch_size": 16}
SENDING = {"send_texts": True}
ROWS = {
    f"{name}, {budget['budget']} × {budget['batch_size']}": (domain, budget)
    for name, domain in DOMAINS.items()
    for budget in (DEFAULT_BUDGET, SMALL_BUDGET)
}


def measure(runner: Runner, row: tuple[Domain, dict[str, int]]) -> Cells:
    domain, budget = row
    ours = {"generator": generator_for(runner, domain)}
    zero_shot = runner.run(validated, task=domain.held_out, folder=None, **ours)
    yield "zero-shot, which is `z0`", score_cell([zero_shot], "accuracy")
    if domain.pool_fits:
        yield "nothing private sent", _cell(runner, domain, "private", ours, budget)
    if domain.has_classes:
        yield "calibration alone", _cell(runner, domain, "calibrated", ours, budget, calibration_alone)
    yield "`--send_texts`", _cell(runner, domain, "sending", ours, budget | SENDING)

    # BBT comes last, since it costs up to 15 times as much.
    bbt = {"model": domain.model}

    def merit(step_size: float) -> float:
        found = search(runner, domain, f"bbt-{step_size}", bbt, SMALL_BUDGET | SENDING | {"step_size": step_size}, 0)[1]
        return found["after"][found["metric"]]

    step_size = max(domain.bbt_step_sizes, key=merit)
    yield "BBT", _cell(runner, domain, f"bbt-{step_size}", bbt, budget | SENDING | {"step_size": step_size})


def generator_for(runner: Runner, domain: Domain) -> str:
    folder = runner.path("black_box", domain.held_out, "generator")
    runner.run(stage_one, folder=folder, model=domain.model, tasks=domain.tasks, max_steps=domain.steps)
    return folder


def search(
    runner: Runner,
    domain: Domain,
    way: str,
    provider: dict[str, str],
    settings: dict[str, Any],
    seed: int,
    method: Callable[..., Result] = stage_two,
) -> tuple[str, Result]:
    """The vector's folder, and its results on held-out training rows."""
    folder = runner.path("black_box", domain.held_out, f"{way}-{settings['budget']}-{seed}")
    return folder, runner.run(method, task=domain.held_out, folder=folder, seed=seed, **provider, **settings)


def _cell(
    runner: Runner,
    domain: Domain,
    way: str,
    provider: dict[str, str],
    settings: dict[str, Any],
    method: Callable[..., Result] = stage_two,
) -> str:
    runs = []
    for seed in range(runner.seeds):
        folder = search(runner, domain, way, provider, settings, seed, method)[0]
        runs.append(runner.run(validated, task=domain.held_out, folder=folder, seed=seed, **provider))
    return f"{score_cell(runs, 'accuracy')} ({len(runs)})"
