"""Speed and memory of single steps beside LoRA, on a model with random weights. It needs no data and no network."""

import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from harness import Result, Suite, print_header, print_row
from passes import random_batch, trainer_on
from rivals import lora
from transformers import LlamaConfig, LlamaForCausalLM

from hf_quzo import load_model
from hf_quzo.training.losses import sparse_lm_loss
from hf_quzo.workflow.memory import peak_memory_bytes

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "num_key_value_heads": 4}
ROWS, TOKENS, STEPS = 16, 64, 6


def write_model(device: str, folder: str) -> Result:
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**SHAPE))
    model.bfloat16().save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def measure(device: str, folder: str, weights: str, method: str) -> Result:
    """The quickest of a few passes or steps, since the first ones compile and calibrate."""
    batch, marks = random_batch(folder, ROWS, TOKENS, 1, device), list[float]()

    def mark(*_: Any) -> None:
        torch.cuda.synchronize() if device == "cuda" else None
        marks.append(time.perf_counter())

    def repeat(act: Callable[[], Any]) -> None:
        for _ in range(STEPS):
            mark(act())

    def loss(model: Any) -> Any:
        return sparse_lm_loss(model, batch, None)

    if method == "forward pass":
        model = load_model(folder, weights).to(device).requires_grad_(False)
        repeat(lambda: loss(model))
    elif method.startswith("LoRA"):
        step = lora(folder, weights, device, checkpointing=method != "LoRA")[1]
        repeat(lambda: step(loss, 1e-3))
    else:
        with TemporaryDirectory() as out:
            # A long plan, cut short, so that no layer has been rounded in and left out of the timed steps.
            trainer = trainer_on(load_model(folder, weights), batch, out, 100, estimator=method, logging_steps=1)
            trainer.log = lambda *_: (mark(), setattr(trainer.control, "should_training_stop", len(marks) >= STEPS))
            trainer.train()
    return {"seconds": min(map(float.__sub__, marks[1:STEPS], marks)), "peak": peak_memory_bytes()}


def main() -> None:
    suite = Suite(__doc__, needs_data=False)
    folder = str(Path(suite.options.results, "random-llama"))
    suite.run("gpu_check.write_model", folder=folder)
    print_header("weights", "", "seconds", "over a forward pass", "peak MiB", "over a forward pass")
    for weights in ("int8", "int4"):
        methods = ("forward pass", "probe", "LoRA", "LoRA, checkpointing")
        runs = {name: suite.run("gpu_check.measure", folder=folder, weights=weights, method=name) for name in methods}
        for name, run in runs.items():
            time_ratio, peak_ratio = (f"{run[key] / runs['forward pass'][key]:.2f}" for key in ("seconds", "peak"))
            print_row(weights, name, f"{run['seconds']:.3f}", time_ratio, f"{run['peak'] / 2**20:.0f}", peak_ratio)


if __name__ == "__main__":
    main()
