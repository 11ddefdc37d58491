"""What we learn in up to twice the best LoRA's time, beside what the exact gradient would in as many steps as LoRA."""

from contest import Contest, describe
from harness import Suite, mean, print_header, print_row, summary

TIMED_STEPS = 10
FEW_SHOT = {"model": "FacebookAI/roberta-large", "shots": 16, "rows": 500}
CONTESTS = [
    Contest("snips_json, exact match", "snips_json", "exact_match", 250, held_out=100, found=(1e-2, 0.5, 250)),
    Contest("e2e, loss", "e2e", "loss", 40, held_out=64, found=(1e-2, 0.5, 40)),
    Contest("SQuAD, exact match", "squad", "exact_match", 30, held_out=64, found=(1e-3, 1.0, 18)),
    Contest("Alpaca, loss", "alpaca", "loss", 20, held_out=32, found=(3e-3, 1.0, 12)),
    Contest("ARC-Easy", "arc_easy", "accuracy", 30, {"rows": 500}, found=(1e-3, 0.5, 30)),
    Contest("CommonsenseQA", "commonsense_qa", "accuracy", 30, {"rows": 500}, found=(1e-3, 0.5, 30)),
    Contest("COPA", "copa", "accuracy", 30, held_out=80, found=(1e-3, 0.5, 30)),
    Contest("banking77", "banking77", "accuracy", 100, {"rows": 500}, held_out=100, found=(3e-3, 0.25, 150)),
    Contest(
        "Financial PhraseBank, balanced, int4",
        "financial_phrasebank",
        "balanced_accuracy",
        40,
        weights="int4",
        found=(1e-2, 0.5, 40),
    ),
]
# Each stands beside the accuracy that the MeZO paper reports, and takes as many steps as `quzo train` would.
PUBLISHED = [
    (Contest("RoBERTa-large, TREC, 16 rows a class", "trec", "accuracy", 60, FEW_SHOT), 76.9),
    (Contest("RoBERTa-large, SST-2, 16 rows a class", "sst2", "accuracy", 60, FEW_SHOT), 90.5),
]


def main() -> None:
    suite = Suite(__doc__)
    print_header("task", "untuned", "LoRA", "its weights, rate and depth", "hf_quzo", "of its gain", "exact gradient")
    for contest in (contest for contest in CONTESTS if suite.wants(contest.name)):
        lora, metric = contest.best_lora(suite), contest.metric
        theirs, untuned = contest.report(suite, lora), contest.report(suite, contest.ours(0, "untuned"))[:1]
        pace = contest.trial(suite, **contest.ours(TIMED_STEPS))["seconds"] / TIMED_STEPS
        ours = contest.report(suite, contest.ours(int(2 * mean(theirs, "seconds") / pace)))
        ceiling = contest.report(suite, contest.ours(lora["steps"], "ceiling"))
        gain, rival_gain = (mean(runs, metric) - mean(untuned, metric) for runs in (ours, theirs))
        share = f"{gain / rival_gain:.0%}" if rival_gain else ""
        cells = contest.cell(theirs), describe(lora), contest.cell(ours), share, summary(ceiling, metric)
        print_row(contest.name, summary(untuned, metric), *cells)
    for contest, reported in (row for row in PUBLISHED if suite.wants(row[0].name)):
        untuned, ceiling = (
            summary(contest.report(suite, run), contest.metric)
            for run in (contest.ours(0, "untuned"), contest.ours(contest.steps, "ceiling"))
        )
        ours = contest.cell(contest.report(suite, contest.ours(contest.steps)))
        print_row(contest.name, untuned, f"MeZO: {reported}", "", ours, "", ceiling)


if __name__ == "__main__":
    main()
