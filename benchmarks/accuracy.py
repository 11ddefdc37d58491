"""What the default settings reach on each kind of task, on int8 and int4, beside LoRA with AdamW."""

from dataclasses import dataclass, field
from typing import Any

from harness import Result, Suite, mean, print_header, print_row, summary

BASE, LARGE = "FacebookAI/roberta-base", "FacebookAI/roberta-large"


@dataclass
class Row:
    name: str
    run: dict[str, Any]  # the arguments of tuning.tune, or without a task those of tuning.tune_new_head
    steps: int
    lora_steps: int = 0
    metric: str = "accuracy"
    by_gain: bool = False  # judged by its gain over the untuned model, so int4 needs an untuned figure of its own
    int8_extras: dict[str, Any] = field(default_factory=dict)  # what else to score, for a table that shares this run

    def runs(self, suite: Suite, method: str, **settings: Any) -> list[Result]:
        function = "tuning.tune" if "task" in self.run else "tuning.tune_new_head"
        call = {**self.run, "method": method, **settings}
        if method == "untuned":
            return [suite.run(function, **call)] if "task" in self.run else []
        steps = self.lora_steps if method == "lora" else self.steps
        return suite.run_seeds(function, steps=steps, **call) if steps else []

    def cell(self, suite: Suite, method: str, **settings: Any) -> str:
        """The score, and the seconds of training where they are to be compared with LoRA's."""
        if not (runs := self.runs(suite, method, **settings)):
            return ""
        timed = runs[0]["steps"] and "weights" not in self.run | settings
        return summary(runs, self.metric) + (f" ({mean(runs, 'seconds'):.0f} s)" if timed else "")


REASONING: dict[str, Any] = {"also": ["arc_easy", "piqa"], "rows": 500}
ALPACA = Row("Alpaca, loss", {"task": "alpaca"}, 25, 25, metric="loss", by_gain=True, int8_extras=REASONING)
ROWS = [
    Row("TREC", {"task": "trec"}, 120, 40),
    Row("SST-2", {"task": "sst2"}, 100, 40),
    Row("Financial PhraseBank", {"task": "financial_phrasebank"}, 180, 40),
    Row("RTE", {"task": "rte"}, 50, 25),
    Row("SQuAD, exact match", {"task": "squad"}, 30, 30, metric="exact_match"),
    ALPACA,
    Row("COPA", {"task": "copa"}, 30, 30, by_gain=True),
    Row("ARC-Easy", {"task": "arc_easy", "rows": 500}, 30, 20, by_gain=True),
    Row("RoBERTa-large, TREC 16-shot", {"task": "trec", "model": LARGE, "shots": 16}, 150),
    Row("RoBERTa-large, SST-2 16-shot", {"task": "sst2", "model": LARGE, "shots": 16}, 150),
    Row("RoBERTa-base, TREC with a new head", {"model": BASE}, 150, 60),
]
VARIANTS = [
    Row("TREC, int4, 500 steps", {"task": "trec", "weights": "int4"}, 500),
    Row("TREC, int4, a LoRA adapter, 120 steps", {"task": "trec", "weights": "int4", "peft": "lora"}, 120),
    Row("Financial PhraseBank, 100 steps", {"task": "financial_phrasebank"}, 100),
]


def main() -> None:
    suite = Suite(__doc__)
    print_header("task", "steps, ours / LoRA's", "untuned", "LoRA", "int8", "int4")
    for row in (row for row in ROWS if suite.wants(row.name)):
        cells = [row.cell(suite, "untuned"), row.cell(suite, "lora"), row.cell(suite, "auto", **row.int8_extras)]
        steps = f"{row.steps} / {row.lora_steps or '-'}"
        print_row(row.name, steps, *cells, row.cell(suite, "auto", weights="int4"))
    print_header("variant", "accuracy")
    for row in (row for row in VARIANTS if suite.wants(row.name)):
        print_row(row.name, row.cell(suite, "auto"))
    print_header("on int4", "untuned", "LoRA")
    for row in (row for row in ROWS if row.by_gain and suite.wants(row.name)):
        lora = row.cell(suite, "lora", weights="int4") if row.metric == "loss" else ""
        print_row(row.name, row.cell(suite, "untuned", weights="int4"), lora)


if __name__ == "__main__":
    main()
