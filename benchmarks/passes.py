"""Measurements that need no data: the time of single passes, the memory of a 7B model, and directions."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import SMALL, Result
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from hf_quzo import QuZOConfig, QuZOTrainer, load_model
from hf_quzo.estimators import ESTIMATORS, Settings, Step
from hf_quzo.training.losses import sparse_lm_loss
from hf_quzo.workflow.memory import peak_memory_bytes


def random_batch(model: str, rows: int, tokens: int, scored: int, device: str) -> dict[str, torch.Tensor]:
    ids = torch.randint(
        AutoConfig.from_pretrained(model).vocab_size, (rows, tokens), generator=torch.Generator().manual_seed(0)
    )
    return {"input_ids": ids.to(device), "labels": ids.where(torch.arange(tokens) >= tokens - scored, -100).to(device)}


def trainer_on(model: Any, batch: dict[str, torch.Tensor], folder: str, steps: int, **settings: Any) -> QuZOTrainer:
    rows = [{name: values[index].cpu() for name, values in batch.items()} for index in range(len(batch["labels"]))]
    args = QuZOConfig(folder, max_steps=steps, per_device_train_batch_size=len(rows), save_strategy="no", **settings)
    return QuZOTrainer(model, args, train_dataset=rows)


def time_passes(device: str, weights: str, activations: str, pending_rank: int | None) -> Result:
    """Batches of 16 rows of 64 tokens, with the last token scored. Each figure is the best of a few."""
    batch = random_batch(SMALL, 16, 64, 1, device)
    plain, model = load_model(SMALL, "none").to(device), load_model(SMALL, weights, activations=activations).to(device)

    @torch.no_grad()
    def seconds(model: Any) -> float:
        start = time.perf_counter()
        float(sparse_lm_loss(model, batch, None))  # type: ignore[arg-type]
        return time.perf_counter() - start

    fp32, forward = (min(seconds(timed) for _ in range(3)) for timed in (plain, model))
    marks: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_on(model, batch, folder, 5, estimator="qrge2", pending_rank=pending_rank, logging_steps=1)
        trainer.log = lambda *_: marks.append(trainer.train_seconds)  # type: ignore[method-assign]
        trainer.train()
    return {"fp32": fp32, "forward": forward, "step": min(marks[1] - marks[0], marks[2] - marks[1])}


def tune_7b(device: str, folder: str) -> Result:
    """Loading as int4, two steps on 4 rows of 32 tokens, and saving."""
    with tempfile.TemporaryDirectory() as out:
        trainer = trainer_on(load_model(folder, "int4"), random_batch(folder, 4, 32, 1, device), out, 2)
        trainer.train()
        trainer.save_model()
    return {"total": peak_memory_bytes()}


def direction_moments(device: str, method: str, bits: list[int]) -> Result:
    """For each number of bits, E[u₁·u₂], by which the estimate is stretched, and the correlation of u₁ with u₂."""
    estimator: Any = ESTIMATORS[method]()
    moments = {}
    for count in bits:
        estimator.settings = Settings(perturbation_bits=count)
        u1, u2 = (estimator.direction(Step(0, 0).stream(device=device), (2**22,), late).rows() for late in (0, 1))
        moments[str(count)] = (float((u1 * u2).mean()), float(torch.cosine_similarity(u1.double(), u2.double(), 0)))
    return moments


def write_7b(device: str, folder: str) -> Result:
    """A bf16 checkpoint with LLaMA-7B's shapes and random weights, one block to a file."""
    config, path = LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16"), Path(folder)
    config.save_pretrained(path)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    pool = (0.02 * torch.randn(2**27 + 2**20)).bfloat16()  # overlapping slices of it spare 7 billion draws
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
    starts = {name: 997 * index for index, name in enumerate(shapes)}
    for file in set(files.values()):
        tensors = {
            name: pool[starts[name] :][: shape.numel()].view(shape).clone()
            for name, shape in shapes.items()
            if files[name] == file
        }
        save_file(
            {name: t if t.ndim > 1 else torch.ones_like(t) for name, t in tensors.items()},
            path / file,
            {"format": "pt"},
        )
    (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return {"parameters": sum(shape.numel() for shape in shapes.values())}
