"""Tuning on a reward alone: a request's intent as JSON. The model is never shown an answer."""

import json
import random
import tempfile
from typing import Any

import derived
from harness import SMALL, Result
from tuning import clock

from hf_quzo import QuZOConfig, QuZOTrainer

SYSTEM = 'Reply only with JSON: {"intent": "..."}'


def fields(completion: list[dict[str, str]]) -> dict[str, Any] | None:
    try:
        found = json.loads(completion[0]["content"])
    except ValueError:
        return None
    return found if isinstance(found, dict) else None


def has_braces(completions: list[Any]) -> list[float]:
    texts = (completion[0]["content"].strip() for completion in completions)
    return [(text.startswith("{") + text.endswith("}")) / 2 for text in texts]


def valid_json(completions: list[Any]) -> list[float]:
    return [float(fields(completion) is not None) for completion in completions]


def right_fields(completions: list[Any]) -> list[float]:
    return [float(list(fields(completion) or {}) == ["intent"]) for completion in completions]


def rows_of(split: str) -> list[dict[str, Any]]:
    requests = (row["prompt"] for row in derived.rows_of("snips_json", split))
    return [{"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]} for text in requests]


def tune(device: str, steps: int = 12, rows: int = 100, method: str = "auto", searching: bool = False) -> Result:
    """When `searching`, the rows that are scored are held out of the training rows."""
    train = rows_of("train")
    random.Random(0).shuffle(train)
    held_out, train = (train[:rows], train[rows:]) if searching else (rows_of("validation")[:rows], train)
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 32, "max_completion_length": 20}
    with tempfile.TemporaryDirectory() as folder:
        args = QuZOConfig(folder, estimator=method, max_steps=steps, save_strategy="no", logging_steps=1, **sizes)
        funcs = [has_braces, valid_json, right_fields]
        trainer = QuZOTrainer(f"{SMALL}-Instruct", args, train_dataset=train, eval_dataset=held_out, reward_funcs=funcs)

        def rewards() -> dict[str, float]:
            metrics = trainer.evaluate()
            return {func.__name__: metrics[f"eval_rewards/{func.__name__}/mean"] for func in funcs}

        before, start = rewards(), clock(device)
        trainer.train()
        return {"steps": steps, "seconds": clock(device) - start, "before": before, "after": rewards()}
