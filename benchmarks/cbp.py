"""CBP-Tuning on a task that stage 1 never saw, in each of three domains, as balanced accuracy on validation rows."""

from harness import Suite, print_header, print_row

# domain: (stage 1's tasks, the held-out task, whose texts stand in as public ones, rows an evaluation)
DOMAINS = {
    "financial": (["fiqa_sa", "fomc"], "financial_phrasebank", "fiqa_sa", 32),
    "commonsense": (["commonsense_qa", "arc_easy", "piqa"], "copa", None, 16),
    "medical": (["medmcqa", "mmlu_medical", "pubmedqa"], "medical_questions_pairs", None, 16),
}
BUDGETS = {"financial": 300, "commonsense": 100, "medical": 100}
SHORTER_STAGE_ONE = {"commonsense": {"max_steps": 80}, "medical": {"max_steps": 80}}
WAYS = ("zero-shot", "z0", "tuned", "public data", "BBT")


def main() -> None:
    suite = Suite(__doc__)
    print_header("held-out task", "budget", "majority", *WAYS)
    for domain, (tasks, held_out, public, batch_size) in DOMAINS.items():
        if suite.wants(domain):
            folder = str(suite.options.results / f"generator-{domain}")
            suite.run("prompting.stage_one", tasks=tasks, folder=folder, **SHORTER_STAGE_ONE.get(domain, {}))
            run = {
                "folder": folder,
                "task": held_out,
                "public": public,
                "batch_size": batch_size,
                "budget": BUDGETS[domain],
            }
            results = suite.run_all("prompting.stage_two", [run | {"way": way} for way in WAYS])
            cells = [
                f"{r['balanced_accuracy']:.1%}" + f" ({r['seconds']:.0f} s)" * bool(r["evaluations"]) for r in results
            ]
            print_row(held_out, BUDGETS[domain], f"{1 / results[0]['classes']:.1%}", *cells)


if __name__ == "__main__":
    main()
