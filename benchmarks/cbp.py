"""CBP-Tuning on a task that stage 1 never saw, in three domains, as balanced accuracy on validation rows."""

from typing import NamedTuple

from harness import SEEDS, SMALL, Result, Suite, print_header, print_row, summary


class Domain(NamedTuple):
    tasks: list[str]  # of stage 1
    steps: int
    held_out: str
    has_classes: bool
    model: str = SMALL
    bbt_step_sizes: tuple[float, ...] = (1.0,)  # its paper's, and more where our own settings were chosen


class Trial(NamedTuple):
    """A row of the table, with the number of seeds for each way. BBT costs up to 15 times as much as a deep prompt."""

    domain: str
    budget: int
    batch_size: int
    tuned: int = SEEDS
    bbt: int = 0
    public: int = 0


LARGER = "HuggingFaceTB/SmolLM2-1.7B"
DOMAINS = {
    "financial": Domain(["fiqa_sa", "fomc"], 72, "financial_phrasebank", True, SMALL, (1.0, 0.3, 3.0)),
    "commonsense": Domain(["arc_easy", "piqa", "copa"], 100, "commonsense_qa", False),
    "causes": Domain(["commonsense_qa", "arc_easy", "piqa"], 48, "copa", False),
    "medical": Domain(["medmcqa", "mmlu_medical", "pubmedqa"], 48, "medical_questions_pairs", True, LARGER),
}
PUBLIC_TEXTS = {"financial": "fiqa_sa"}
DEFAULT_BUDGET, SMALL_BUDGET = (600, 32), (100, 16)
TRIALS = [
    Trial("financial", *DEFAULT_BUDGET, bbt=1, public=SEEDS),
    Trial("financial", *SMALL_BUDGET, bbt=2),
    Trial("commonsense", *DEFAULT_BUDGET, tuned=1),
    Trial("commonsense", *SMALL_BUDGET, bbt=1),
    Trial("causes", *SMALL_BUDGET, tuned=2, bbt=1),
    Trial("medical", *DEFAULT_BUDGET, tuned=1),
]
WAYS = ("zero-shot, which is z0", "calibration alone", "tuned", "`--public_data`", "BBT")


def folders(suite: Suite, trial: Trial, way: str, seeds: int) -> list[str]:
    home = suite.options.results / f"cbp-{trial.domain}"
    return [str(home / f"{way}-{trial.budget}-{seed}") for seed in range(seeds)]


def searched(suite: Suite, trial: Trial, way: str, seeds: int, **run: str | float | None) -> dict[str, Result]:
    """Each seed's folder, and its results on held-out training rows."""
    run |= {"task": DOMAINS[trial.domain].held_out, "budget": trial.budget, "batch_size": trial.batch_size}
    places = folders(suite, trial, way, seeds)
    calls = [run | {"folder": folder, "seed": seed} for seed, folder in enumerate(places)]
    return dict(zip(places, suite.run_all("prompting.stage_two", calls), strict=True))


def with_generator(suite: Suite, trial: Trial) -> list[list[float]]:
    """The score of each seed, for each of the ways but BBT."""
    domain, generator = DOMAINS[trial.domain], str(suite.options.results / f"cbp-{trial.domain}" / "generator")
    suite.run("prompting.stage_one", folder=generator, model=domain.model, tasks=domain.tasks, max_steps=domain.steps)
    ours = {"generator": generator, "task": domain.held_out}
    budget = {"budget": trial.budget, "batch_size": trial.batch_size}
    if calibrated := folders(suite, trial, "calibrated", trial.tuned * domain.has_classes):
        suite.run("prompting.calibration_alone", folders=calibrated, **ours, **budget)
    tuned = searched(suite, trial, "tuned", trial.tuned, generator=generator)
    public = searched(suite, trial, "public", trial.public, generator=generator, public=PUBLIC_TEXTS.get(trial.domain))
    found = iter(suite.run("prompting.validated", folders=[None, *calibrated, *tuned, *public], **ours)["scores"])
    return [[next(found) for _ in way] for way in ([None], calibrated, tuned, public)]


def with_bbt(suite: Suite, trial: Trial) -> str:
    """Its step size is the one that does best on held-out training rows, at the small budget."""
    domain = DOMAINS[trial.domain]

    def search(trial: Trial, step_size: float, seeds: int) -> dict[str, Result]:
        return searched(suite, trial, f"bbt-{step_size}", seeds, step_size=step_size, model=domain.model)

    def merit(step_size: float) -> float:
        (found,) = search(Trial(trial.domain, *SMALL_BUDGET), step_size, 1).values()
        return found["after"][found["metric"]]

    step_size, run = max(domain.bbt_step_sizes, key=merit), {"model": domain.model, "task": domain.held_out}
    places = search(trial, step_size, trial.bbt)
    scored = suite.run_all("prompting.validated", [run | {"folders": [at], "seed": i} for i, at in enumerate(places)])
    return f"{cell([result['scores'][0] for result in scored])}, step size {step_size:g}"


def cell(scores: list[float]) -> str:
    return f"{summary([{'score': score} for score in scores], 'score')} ({len(scores)})" if scores else ""


def main() -> None:
    suite = Suite(__doc__)
    print_header("held-out task", "evaluations × rows", *WAYS)
    for trial in TRIALS:
        if suite.wants(f"{trial.domain} {trial.budget}"):
            cells = [*map(cell, with_generator(suite, trial)), with_bbt(suite, trial) if trial.bbt else ""]
            print_row(DOMAINS[trial.domain].held_out, f"{trial.budget} × {trial.batch_size}", *cells)


if __name__ == "__main__":
    main()
