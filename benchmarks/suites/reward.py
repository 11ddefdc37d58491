"""Tuning on a reward alone: a request's intent as JSON. The model is never shown an answer."""

import json
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.public_data import rows_of
from benchmarks.runner import SMALL, Result, Runner, clock
from benchmarks.tables import Cells
from hf_quzo import QuZOConfig, QuZOTrainer

SYSTEM = 'Reply only with JSON: {"intent": "..."}'
STEPS = 12
SCORED_ROWS = 100
ROWS = {"untuned": "before", f"after {STEPS} steps": "after"}


def _fields(completion: list[dict[str, str]]) -> dict[str, Any] | None:
    try:
        found = json.loads(completion[0]["content"])
    except ValueError:
        return None
    return found if isinstance(found, dict) else None


def has_braces(completions: list[Any]) -> list[float]:
    texts = (completion[0]["content"].strip() for completion in completions)
    return [(text.startswith("{") + text.endswith("}")) / 2 for text in texts]


def valid_json(completions: list[Any]) -> list[float]:
    return [float(_fields(completion) is not None) for completion in completions]


def right_fields(completions: list[Any]) -> list[float]:
    return [float(list(_fields(completion) or {}) == ["intent"]) for completion in completions]


REWARDS = {"braces at both ends": has_braces, "valid JSON": valid_json, "just the field `intent`": right_fields}


def measure(runner: Runner, moment: str) -> Cells:
    run = runner.run(tune)
    for column, reward in REWARDS.items():
        yield column, f"{run[moment][f'eval_rewards/{reward.__name__}/mean']:.1%}"
    if moment == "after":
        yield "seconds", f"{run['seconds']:.0f}"


def _prompts(split: str) -> list[dict[str, Any]]:
    requests = (row["prompt"] for row in rows_of("snips_json", split))
    return [{"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]} for text in requests]


def tune(model: str = f"{SMALL}-Instruct", steps: int = STEPS) -> Result:
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 32, "max_completion_length": 20}
    with TemporaryDirectory() as folder:
        trainer = QuZOTrainer(
            model,
            QuZOConfig(folder, max_steps=steps, save_strategy="no", **sizes),
            train_dataset=_prompts("train"),
            eval_dataset=_prompts("validation")[:SCORED_ROWS],
            reward_funcs=list(REWARDS.values()),
        )
        before = trainer.evaluate()
        start = clock()
        trainer.train()
        return {"seconds": clock() - start, "before": before, "after": trainer.evaluate()}
