"""CBP-Tuning on a task that stage 1 never saw, in three domains, as balanced accuracy on validation rows."""

from typing import NamedTuple

from harness import SEEDS, SMALL, Suite, print_header, print_row, summary


class Domain(NamedTuple):
    tasks: list[str]  # of stage 1
    steps: int
    held_out: str
    has_classes: bool
    model: str = SMALL


class Trial(NamedTuple):
    """A row of the table, with the number of seeds for each way. BBT costs up to 15 times as much as a deep prompt."""

    domain: str
    budget: int
    batch_size: int
    tuned: int = SEEDS
    bbt: int = 0
    public: int = 0


LARGER = "HuggingFaceTB/SmolLM2-360M"
DOMAINS = {
    "financial": Domain(["fiqa_sa", "fomc"], 72, "financial_phrasebank", True),
    "commonsense": Domain(["arc_easy", "piqa", "copa"], 100, "commonsense_qa", False),
    "causes": Domain(["commonsense_qa", "arc_easy", "piqa"], 48, "copa", False),
    "medical": Domain(["medmcqa", "mmlu_medical", "pubmedqa"], 48, "medical_questions_pairs", True, LARGER),
}
PUBLIC_TEXTS = {"financial": "fiqa_sa"}
TRIALS = [
    Trial("financial", 600, 32, bbt=1, public=SEEDS),
    Trial("financial", 100, 16, bbt=2),
    Trial("commonsense", 600, 32),
    Trial("commonsense", 100, 16, bbt=1),
    Trial("causes", 100, 16, tuned=2, bbt=1),
    Trial("medical", 600, 32, tuned=1),
]
WAYS = ("zero-shot, which is z0", "calibration alone", "tuned", "`--public_data`", "BBT")


def measure(suite: Suite, trial: Trial) -> list[list[float]]:
    """Each way's score for each of its seeds."""
    domain, home = DOMAINS[trial.domain], suite.options.results / f"cbp-{trial.domain}"
    ours = {"generator": str(home / "generator"), "task": domain.held_out}
    bbt = {"model": domain.model, "task": domain.held_out}
    budget = {"budget": trial.budget, "batch_size": trial.batch_size}
    stage_one = {"model": domain.model, "tasks": domain.tasks, "max_steps": domain.steps}
    suite.run("prompting.stage_one", folder=ours["generator"], **stage_one)

    def folders(way: str, seeds: int) -> list[str]:
        return [str(home / f"{way}-{trial.budget}-{seed}") for seed in range(seeds)]

    def searched(way: str, seeds: int, **run: str | None) -> list[str]:
        calls = [run | budget | {"folder": folder, "seed": seed} for seed, folder in enumerate(folders(way, seeds))]
        suite.run_all("prompting.stage_two", calls)
        return folders(way, seeds)

    if calibrated := folders("calibrated", trial.tuned * domain.has_classes):
        suite.run("prompting.calibration_alone", folders=calibrated, **ours, **budget)
    tuned = searched("tuned", trial.tuned, **ours)
    public = searched("public", trial.public, public=PUBLIC_TEXTS.get(trial.domain), **ours)
    found = iter(suite.run("prompting.validated", folders=[None, *calibrated, *tuned, *public], **ours)["scores"])
    scores = [[next(found) for _ in way] for way in ([None], calibrated, tuned, public)]
    calls = [bbt | {"folders": [folder], "seed": seed} for seed, folder in enumerate(searched("bbt", trial.bbt, **bbt))]
    return [*scores, [result["scores"][0] for result in suite.run_all("prompting.validated", calls)]]


def main() -> None:
    suite = Suite(__doc__)
    print_header("held-out task", "evaluations × rows", *WAYS)
    for trial in TRIALS:
        if suite.wants(f"{trial.domain} {trial.budget}"):
            cells = [summary([{"score": s} for s in way], "score") if way else "" for way in measure(suite, trial)]
            print_row(DOMAINS[trial.domain].held_out, f"{trial.budget} × {trial.batch_size}", *cells)


if __name__ == "__main__":
    main()
