"""What the default settings reach on each kind of task, on int8 and int4."""

from dataclasses import dataclass, field
from typing import Any

from harness import Result, Suite, print_header, print_row, summary

BASE = "FacebookAI/roberta-base"


@dataclass
class Row:
    name: str
    run: dict[str, Any]  # the arguments of tuning.tune, or without a task those of tuning.tune_new_head
    steps: int
    metric: str = "accuracy"
    int8_extras: dict[str, Any] = field(default_factory=dict)  # what else to score, for a table that shares this run

    def runs(self, suite: Suite, method: str, **settings: Any) -> list[Result]:
        function = "tuning.tune" if "task" in self.run else "tuning.tune_new_head"
        call = {**self.run, "method": method, **settings}
        if method == "untuned":
            return [suite.run(function, **call)] if "task" in self.run else []
        return suite.run_seeds(function, steps=self.steps, **call)

    def cell(self, suite: Suite, method: str, **settings: Any) -> str:
        runs = self.runs(suite, method, **settings)
        return summary(runs, self.metric) if runs else ""


REASONING: dict[str, Any] = {"also": ["arc_easy", "piqa"], "rows": 500}
ALPACA = Row("Alpaca, loss", {"task": "alpaca"}, 25, "loss", REASONING)
ROWS = [
    Row("TREC", {"task": "trec"}, 120),
    Row("SST-2", {"task": "sst2"}, 100),
    Row("Financial PhraseBank", {"task": "financial_phrasebank"}, 180),
    Row("RTE", {"task": "rte"}, 50),
    Row("SQuAD, exact match", {"task": "squad"}, 30, "exact_match"),
    ALPACA,
    Row("COPA", {"task": "copa"}, 30),
    Row("ARC-Easy", {"task": "arc_easy", "rows": 500}, 30),
    Row("banking77", {"task": "banking77", "rows": 500}, 200),
    Row("RoBERTa-base, TREC with a new head", {"model": BASE}, 150),
]


def main() -> None:
    suite = Suite(__doc__)
    print_header("task", "steps", "untuned", "int8", "int4")
    for row in (row for row in ROWS if suite.wants(row.name)):
        cells = [row.cell(suite, "untuned"), row.cell(suite, "auto", **row.int8_extras)]
        print_row(row.name, row.steps, *cells, row.cell(suite, "auto", weights="int4"))


if __name__ == "__main__":
    main()
