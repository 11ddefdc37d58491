"""The public data sets in the folder that --data names, and tasks of other kinds that are made from their columns."""

import json
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from benchmarks.runner import ROOT, SMALL, Result, Runner

TEXT_BLOCK = 64  # tokens

Rows = list[dict[str, Any]]


def rows_of(task: str, split: str) -> Rows:
    if task in DERIVED:
        return DERIVED[task](split)
    path = Path(os.environ.get("QUZO_DATA", "DATA"), task, f"{split}.jsonl")
    if not path.is_file():
        raise SystemExit(f"There is no {path}. Give --data the folder that holds {task}.")
    return list(map(json.loads, path.read_bytes().splitlines()))


def options_of(task: str, model: str = SMALL) -> dict[str, Any]:
    """The task's options for `quzo train`, which for most are in examples/recipes."""
    if task == "text":
        return {"max_length": TEXT_BLOCK}
    name = f"{task}_masked" if "roberta" in model else task
    path = ROOT / f"examples/recipes/{name}.yaml"
    return yaml.load(path.read_text(), Loader=yaml.BaseLoader) if path.exists() else {}


def training_flags(runner: Runner, task: str, rows: int | None = None) -> dict[str, str]:
    """The `data` and `config` with which the command learns the task's first training rows."""
    path = runner.path("data", f"{task}-{rows or 'all'}.json")
    runner.run_once(write_training_rows, task=task, rows=rows, path=path)
    recipe = ROOT / f"examples/recipes/{task}.yaml"
    return {"data": path, "config": str(recipe)} if recipe.exists() else {"data": path}


def write_training_rows(task: str, rows: int | None, path: str) -> Result:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(rows_of(task, "train")[:rows]))
    return {}


def sentiment_scores(split: str) -> Rows:
    return [{"text": row["sentence"], "score": row["score"]} for row in rows_of("fiqa_sa", split)]


def attributes_mentioned(split: str) -> Rows:
    """Which attributes of a restaurant a description was written from, apart from its name."""
    rows = rows_of("e2e", split)
    return [{"text": row["completion"], "labels": re.findall(r", ([\w ]+)\[", row["prompt"])} for row in rows]


def intent_pairs(split: str) -> Rows:
    """A request's own intent is preferred to another one, drawn at random."""
    rows = rows_of("banking77", split)[:600]
    names = sorted({row["category"] for row in rows})
    draw = random.Random(0)
    return [
        {
            "prompt": f"{row['text']}\nTopic:",
            "chosen": " " + row["category"].replace("_", " "),
            "rejected": " " + draw.choice([name for name in names if name != row["category"]]).replace("_", " "),
        }
        for row in rows
    ]


def descriptions(split: str) -> Rows:
    return [{"text": row["completion"]} for row in rows_of("e2e", split)]


DERIVED: dict[str, Callable[[str], Rows]] = {
    "regression": sentiment_scores,
    "multi_label": attributes_mentioned,
    "preference": intent_pairs,
    "text": descriptions,
}
