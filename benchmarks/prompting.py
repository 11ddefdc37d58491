"""The two stages of CBP-Tuning as benchmark runs, with the provider in the same process."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import SMALL, Result
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor, nn
from transformers import AutoTokenizer
from tuning import recipe

from hf_quzo import load_model
from hf_quzo.blackbox import CBPConfig, CBPTuner, Provider, predict, pretrain
from hf_quzo.quant.randomness import Stream
from hf_quzo.tasks import TaskOptions, load_task, read_table

SCORED_ROWS = 500


class RandomProjection(nn.Module):
    """BBT's prompt, p0 + A·z, with no generator. With 0 tokens it is no prompt at all."""

    def __init__(self, embeddings: Tensor, tokens: int) -> None:
        super().__init__()
        stream, self.tokens, self.z0 = Stream("bbt"), tokens, torch.zeros(500)
        self.start = embeddings[stream.permutation(5000)[:tokens]].float()
        self.projection = (stream.normal((*self.start.shape, 500)) / 500**0.5).to(self.start) * embeddings.std()

    def forward(self, mean_embeddings: Tensor, z: Tensor) -> Tensor:
        return (self.start + self.projection @ z).expand(len(mean_embeddings), -1, -1)


def rows_of(task: str, split: str) -> list[dict[str, Any]]:
    return read_table(Path(os.environ["QUZO_DATA"], task, f"{split}.jsonl")).rows


def stage_one(device: str, tasks: list[str], folder: str, **options: Any) -> Result:
    start, data = time.perf_counter(), [(rows_of(task, "train"), TaskOptions(**recipe(task))) for task in tasks]
    return {
        **pretrain(SMALL, data, folder, overwrite=True, quiet=True, **options),
        "seconds": time.perf_counter() - start,
    }


def stage_two(
    device: str, folder: str, task: str, way: str, budget: int, batch_size: int, public: str | None
) -> Result:
    """Without a `public` task, the second half of the training rows loses its labels and plays the public texts."""
    if way in ("zero-shot", "BBT"):
        model = load_model(SMALL).to(device)
        prompts = RandomProjection(model.get_input_embeddings().weight.detach(), 50 if way == "BBT" else 0)
        provider = Provider(model, AutoTokenizer.from_pretrained(SMALL), prompts)
    else:
        provider = Provider.open(folder)
    private, settings = rows_of(task, "train"), dict[str, Any]()
    if way == "public data":
        private, texts = (
            (private, rows_of(public, "train"))
            if public
            else (private[: len(private) // 2], private[len(private) // 2 :])
        )
        settings = {
            "public_data": [{k: v for k, v in row.items() if k != "label"} for row in texts[:600]],
            "local_steps": 60,
        }
    settings |= {
        "budget": 0 if way in ("zero-shot", "z0") else budget,
        "search": "cma" if way == "BBT" else "guided",
    }
    with tempfile.TemporaryDirectory() as vector:
        start = time.perf_counter()
        found = CBPTuner(provider, CBPConfig(vector, batch_size=batch_size, quiet=True, **settings)).tune(
            private, **recipe(task)
        )
        seconds, column = time.perf_counter() - start, load_task(vector).label_column
        answered = predict(provider, vector, rows_of(task, "validation")[:SCORED_ROWS], quiet=True)
    truth, guesses = [row[column] for row in answered], [row["prediction"] for row in answered]
    return found | {
        "balanced_accuracy": balanced_accuracy_score(truth, guesses),
        "classes": len(set(truth)),
        "seconds": seconds,
    }
