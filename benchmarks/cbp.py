"""CBP-Tuning on a task that stage 1 never saw, in each of three domains, as balanced accuracy on validation rows."""

from typing import Any

from harness import Suite, print_header, print_row

SHORT = {"max_steps": 80}
# domain: (stage 1's tasks, its options, the held-out task, the task whose texts stand in as public ones)
DOMAINS: dict[str, tuple[list[str], dict[str, Any], str, str | None]] = {
    "financial": (["fiqa_sa", "fomc"], {}, "financial_phrasebank", "fiqa_sa"),
    "commonsense": (["commonsense_qa", "arc_easy", "piqa"], SHORT, "copa", None),
    "medical": (["medmcqa", "mmlu_medical", "pubmedqa"], SHORT, "medical_questions_pairs", None),
}
WAYS = ("zero-shot", "z0", "tuned", "public data", "BBT")
COMPARED = {"budget": 100, "batch_size": 16}


def main() -> None:
    suite = Suite(__doc__)
    print_header("held-out task", "majority", *WAYS)
    for domain, (tasks, options, held_out, public) in DOMAINS.items():
        if not suite.wants(domain):
            continue
        run = {"folder": str(suite.options.results / f"generator-{domain}"), "task": held_out, "public": public}
        suite.run("prompting.stage_one", tasks=tasks, folder=run["folder"], **options)
        results = suite.run_all("prompting.stage_two", [run | COMPARED | {"way": way} for way in WAYS])
        print_row(held_out, f"{1 / results[0]['classes']:.1%}", *(f"{r['balanced_accuracy']:.1%}" for r in results))


if __name__ == "__main__":
    main()
