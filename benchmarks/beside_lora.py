"""How long we take to come within a point of the best LoRA's score on labels."""

from dataclasses import replace

from contest import Contest, describe
from harness import Suite, mean, print_header, print_row

MARGIN = 0.01 + 1e-9  # of the score, and enough more that a gap of exactly one point passes
LENGTHS = (0.4, 0.8, 1.2, 2.4)  # ours, relative to LoRA's steps at half depth
LORA_LENGTHS = (0.4, 0.7)  # of its best run, if those come as near
ON_INT8 = [
    Contest("TREC", "trec", "accuracy", 100, held_out=400, found=(3e-3, 0.25, 98)),
    Contest("SST-2", "sst2", "accuracy", 50, held_out=400, found=(1e-3, 1.0, 32)),
    Contest("banking77", "banking77", "accuracy", 100, {"rows": 500}, held_out=400, found=(3e-3, 0.25, 150)),
]


def main() -> None:
    suite = Suite(__doc__)
    print_header(
        "task", "LoRA", "its weights, rate and depth", "hf_quzo", "time over LoRA's", "behind on held-out rows"
    )
    for contest in (replace(contest, weights=weights) for contest in ON_INT8 for weights in ("int8", "int4")):
        if not suite.wants(name := f"{contest.name}, {contest.weights}"):
            continue
        lora = contest.best_lora(suite)
        goal = contest.trial(suite, **lora)[contest.metric]
        for shorter in (lora | {"steps": round(length * lora["steps"])} for length in LORA_LENGTHS):
            if goal - contest.trial(suite, **shorter)[contest.metric] <= MARGIN:
                lora = shorter
                break
        for length in LENGTHS:
            run = contest.ours(round(length * contest.steps))
            if (gap := goal - contest.trial(suite, **run)[contest.metric]) <= MARGIN:
                break
        theirs, ours = contest.report(suite, lora), contest.report(suite, run)
        ratio = f"{mean(ours, 'seconds') / mean(theirs, 'seconds'):.2f}"
        print_row(name, contest.cell(theirs), describe(lora), contest.cell(ours), ratio, f"{100 * gap:.1f}")


if __name__ == "__main__":
    main()
