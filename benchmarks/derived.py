"""Tasks of the other kinds, made from the columns of public data sets."""

import json
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


def rows_of(name: str, split: str) -> Rows:
    return list(map(json.loads, Path(os.environ["QUZO_DATA"], name, f"{split}.jsonl").read_bytes().splitlines()))


def sentiment_scores(split: str) -> Rows:
    return [{"text": row["sentence"], "score": row["score"]} for row in rows_of("fiqa_sa", split)]


def attributes_mentioned(split: str) -> Rows:
    """Which attributes of a restaurant a description was written from, apart from its name."""
    return [
        {"text": row["completion"], "labels": re.findall(r", ([\w ]+)\[", row["prompt"])}
        for row in rows_of("e2e", split)
    ]


def intent_pairs(split: str) -> Rows:
    """A request's own intent is preferred to another one, drawn at random."""
    rows, draw = rows_of("banking77", split)[:600], random.Random(0)
    names = sorted({row["category"] for row in rows})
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
