"""Tuning on a reward that checks the answer, beside stock TRL's GRPO with LoRA. The model is never shown an answer."""

import json
import random
import re
from collections.abc import Callable
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.public_data import Rows, rows_of
from benchmarks.rivals import quickest_float_type
from benchmarks.runner import SMALL, Result, Runner, clock, device
from benchmarks.tables import Cells
from hf_quzo import QuZOGRPOConfig, QuZOGRPOTrainer, load_model

MODEL = f"{SMALL}-Instruct"
STEPS = {"intent": 10, "arithmetic": 16}
TRLS_RATES = (3e-4, 1e-3)
OUR_RATES = (1.0, 2.0)
PROMPTS = 4
GENERATIONS = 8
NEW_TOKENS = {"intent": 2, "arithmetic": 4}
TEMPERATURE = 0.7
SCORED_ROWS = 200
SEARCH_ROWS = 100
MOST_WORDS = 8  # of a request, since TRL's step takes as long as its longest row needs
INTENT_WORDS = {
    "PlayMusic": "music",
    "AddToPlaylist": "playlist",
    "BookRestaurant": "restaurant",
    "GetWeather": "weather",
    "RateBook": "rating",
    "SearchCreativeWork": "search",
    "SearchScreeningEvent": "cinema",
}


def intents(split: str) -> Rows:
    words = ", ".join(INTENT_WORDS.values())
    return [
        {
            "prompt": f'Categories: {words}.\n"{row["prompt"]}" Category:',
            "answer": INTENT_WORDS[json.loads(row["completion"])["intent"]],
        }
        for row in rows_of("snips_json", split)
        if len(row["prompt"].split()) <= MOST_WORDS
    ]


def arithmetic(split: str) -> Rows:
    """Sums and differences of numbers up to 30. No pair of numbers is in both splits."""
    pairs = [(large, small) for large in range(2, 31) for small in range(1, large + 1)]
    random.Random(0).shuffle(pairs)
    held_out = SCORED_ROWS // 2
    rows = []
    for large, small in pairs[held_out:] if split == "train" else pairs[:held_out]:
        rows.append({"prompt": f"Math: {large} + {small} =", "answer": str(large + small)})
        rows.append({"prompt": f"Math: {large} - {small} =", "answer": str(large - small)})
    return rows


TASKS: dict[str, Callable[[str], Rows]] = {"intent": intents, "arithmetic": arithmetic}
ROWS = {"the intent of a request": "intent", "sums and differences": "arithmetic"}


def is_right(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    """The completion's first word or number is the answer."""
    return [
        float(re.findall(r"\w+", text.lower())[:1] == [right]) for text, right in zip(completions, answer, strict=True)
    ]


def _splits(task: str) -> dict[str, Rows]:
    """A rate is chosen on rows that are held out of the training rows."""
    rows = TASKS[task]("train")
    random.Random(0).shuffle(rows)
    validation = TASKS[task]("validation")[:SCORED_ROWS]
    return {"train": rows[SEARCH_ROWS:], "search": rows[:SEARCH_ROWS], "validation": validation}


@torch.no_grad()
def accuracy(model: Any, task: str, rows: Rows) -> float:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    rows = sorted(rows, key=lambda row: len(row["prompt"]))
    texts = []
    for start in range(0, len(rows), 50):
        inputs = tokenizer([row["prompt"] for row in rows[start : start + 50]], padding=True, return_tensors="pt")
        output = model.eval().generate(
            **inputs.to(model.device), max_new_tokens=NEW_TOKENS[task], do_sample=False, use_cache=True
        )
        texts += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return fmean(is_right(texts, [row["answer"] for row in rows]))


def _model(method: str) -> Any:
    if method == "trl":
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=quickest_float_type()).to(device())
    return load_model(MODEL, method).to(device())


def untuned(task: str, method: str) -> Result:
    return {"validation": accuracy(_model(method), task, _splits(task)["validation"])}


def tune(task: str, method: str, rate: float, steps: int, seed: int = 0) -> Result:
    """One script for both: `method` is "trl", or the grid that we tune."""
    splits = _splits(task)
    settings = {
        "max_steps": steps,
        "learning_rate": rate,
        "num_generations": GENERATIONS,
        "per_device_train_batch_size": PROMPTS * GENERATIONS,
        "max_completion_length": NEW_TOKENS[task],
        "temperature": TEMPERATURE,
        "use_cpu": device() == "cpu",
        "save_strategy": "no",
        "seed": seed,
    }
    given = {"reward_funcs": is_right, "train_dataset": Dataset.from_list(splits["train"])}
    with TemporaryDirectory() as folder:
        if method == "trl":
            args = trl.GRPOConfig(
                folder, bf16=quickest_float_type() == "bfloat16", activation_checkpointing=False, **settings
            )
            lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
            trainer = trl.GRPOTrainer(_model(method), args=args, peft_config=lora, **given)
        else:
            trainer = QuZOGRPOTrainer(_model(method), args=QuZOGRPOConfig(folder, **settings), **given)
        start = clock()
        trainer.train()
        seconds = clock() - start
    return {"seconds": seconds, "steps": steps} | {
        name: accuracy(trainer.model, task, splits[name]) for name in ("search", "validation")
    }


def measure(runner: Runner, task: str) -> Cells:
    call = {"task": task, "steps": STEPS[task]}
    theirs = {rate: runner.run_once(tune, **call, method="trl", rate=rate) for rate in TRLS_RATES}
    ours = {rate: runner.run(tune, **call, method="int8", rate=rate) for rate in OUR_RATES}
    their_rate = max(theirs, key=lambda rate: theirs[rate]["search"])
    our_rate = max(ours, key=lambda rate: ours[rate]["search"])
    yield "TRL with LoRA", _cell(theirs[their_rate], runner.run_once(untuned, task=task, method="trl"), their_rate)
    before = runner.run(untuned, task=task, method="int8")
    yield "ours, in as many steps", _cell(ours[our_rate], before, our_rate)
    steps = int(STEPS[task] * theirs[their_rate]["seconds"] / 2 / ours[our_rate]["seconds"])
    longer = runner.run(tune, task=task, steps=max(steps, 1), method="int8", rate=our_rate)
    yield "ours, in half of TRL's time", _cell(longer, before, our_rate)


def _cell(run: Result, before: Result, rate: float) -> str:
    scores = f"{100 * before['validation']:.1f} to {100 * run['validation']:.1f}"
    return f"{scores} in {run['seconds']:.0f} s ({run['steps']} steps at {rate:g})"
