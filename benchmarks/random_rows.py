"""Rows of random tokens, for timing passes and steps without any data set."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from benchmarks.runner import clock, device
from benchmarks.tuning import LONG_PLAN, AfterEachStep
from hf_quzo import QuZOConfig, QuZOTrainer
from hf_quzo.training.losses import sparse_lm_loss

ROWS = 16
TOKENS = 64
REPEATS = 6


def random_batch(model: Any, rows: int = ROWS, tokens: int = TOKENS) -> dict[str, Tensor]:
    """The last token of each row is scored."""
    ids = torch.randint(model.config.vocab_size, (rows, tokens), generator=torch.Generator().manual_seed(0))
    labels = ids.where(torch.arange(tokens) == tokens - 1, -100)
    return {"input_ids": ids.to(device()), "labels": labels.to(device())}


def loss_of(model: Any, batch: dict[str, Tensor]) -> Tensor:
    return sparse_lm_loss(model, batch, None)


def quickest(marks: list[float]) -> float:
    """Of the times between marks, since the first passes compile and calibrate."""
    return float(torch.tensor(marks, dtype=torch.float64).diff().min())


@torch.no_grad()
def forward_seconds(model: Any, rows: int = ROWS, tokens: int = TOKENS) -> float:
    batch = random_batch(model.to(device()), rows, tokens)
    marks = []
    for _ in range(REPEATS):
        loss_of(model, batch)
        marks.append(clock())
    return quickest(marks)


def step_seconds(model: Any, **settings: Any) -> float:
    """Of a long plan that is cut short, so that no layer has been rounded in and left out of the timed steps."""
    batch = random_batch(model, ROWS * LONG_PLAN)  # no row comes twice, so no step gains from kept states
    rows = [{name: values[index].cpu() for name, values in batch.items()} for index in range(ROWS * LONG_PLAN)]
    marks = []
    stopwatch = AfterEachStep(lambda *_: marks.append(clock()), last=REPEATS)
    with TemporaryDirectory() as folder:
        args = QuZOConfig(folder, max_steps=LONG_PLAN, per_device_train_batch_size=ROWS, save_strategy="no", **settings)
        QuZOTrainer(model, args, train_dataset=rows, callbacks=[stopwatch]).train()
    return quickest(marks)
