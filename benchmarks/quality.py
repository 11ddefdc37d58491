"""What we learn in up to twice the best LoRA's time, beside what the exact gradient would in as many steps as LoRA."""

from contest import Contest, describe, lora_run
from harness import Suite, mean, print_header, print_row, summary

TIMED_STEPS = 10
FEW_SHOT = {"model": "FacebookAI/roberta-large", "shots": 16}
CONTESTS = [
    Contest("snips_json, short", "snips_json", "exact_match", 60, held_out=100, found=lora_run(1e-2, 0.5, 60)),
    Contest("snips_json, long", "snips_json", "exact_match", 400, held_out=100),
    Contest("e2e, loss", "e2e", "loss", 40, held_out=64, found=lora_run(1e-2, 0.5, 40)),
    Contest("SQuAD, exact match", "squad", "exact_match", 30, held_out=64),
    Contest("Alpaca, loss", "alpaca", "loss", 20, held_out=32, found=lora_run(3e-3, 1.0, 12)),
    Contest("ARC-Easy", "arc_easy", "accuracy", 30, {"rows": 500}),
    Contest("CommonsenseQA", "commonsense_qa", "accuracy", 30, {"rows": 500}),
    Contest("COPA", "copa", "accuracy", 30, held_out=80, found=lora_run(1e-3, 0.5, 30)),
    Contest("banking77", "banking77", "accuracy", 200),
    Contest("Financial PhraseBank, balanced, int4", "financial_phrasebank", "balanced_accuracy", 80, weights="int4"),
    Contest("RoBERTa-large, TREC, 16 rows a class", "trec", "accuracy", 80, FEW_SHOT, held_out=24),
    Contest("RoBERTa-large, SST-2, 16 rows a class", "sst2", "accuracy", 80, FEW_SHOT, held_out=8),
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


if __name__ == "__main__":
    main()
