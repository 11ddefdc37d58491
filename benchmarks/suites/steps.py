"""The time and memory of one step beside LoRA's.

The rows of the random model need no data and no network, so they serve to try a GPU.
"""

from functools import partial
from itertools import product

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.random_rows import REPEATS, forward_seconds, loss_of, quickest, random_batch, step_seconds
from benchmarks.rivals import lora
from benchmarks.runner import SMALL, Result, Runner, clock, device
from benchmarks.tables import Cells, mebibytes
from hf_quzo import load_model
from hf_quzo.workflow.run.memory import peak_memory_bytes

RANDOM = "random model"
RANDOM_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "num_key_value_heads": 4}
METHODS = ("forward pass", "probe", "backprop", "LoRA", "LoRA with checkpointing")
MODELS = (("135M", "int8"), (RANDOM, "int8"), (RANDOM, "int4"))
ROWS = {
    f"{model}, {weights}, {method}": (model, weights, method) for (model, weights), method in product(MODELS, METHODS)
}


def measure(runner: Runner, row: tuple[str, str, str]) -> Cells:
    name, weights, method = row
    model = runner.run_once(write_random, folder=runner.path("models", "random"))["folder"] if name == RANDOM else SMALL
    run = runner.run(time_method, model=model, weights=weights, method=method)
    forward = runner.run(time_method, model=model, weights=weights, method="forward pass")
    yield "seconds", f"{run['seconds']:.3f}"
    yield "over a forward pass", f"{run['seconds'] / forward['seconds']:.2f}"
    yield "peak MiB", mebibytes(run["peak"])


def write_random(folder: str) -> Result:
    with torch.device(device()):
        model = LlamaForCausalLM(LlamaConfig(**RANDOM_SHAPE))
    model.bfloat16().save_pretrained(folder)
    return {"folder": folder}


def time_method(model: str, weights: str, method: str) -> Result:
    if method == "forward pass":
        seconds = forward_seconds(load_model(model, weights))
    elif method.startswith("LoRA"):
        seconds = _lora_seconds(model, weights, checkpointing=method != "LoRA")
    else:
        seconds = step_seconds(load_model(model, weights), estimator=method)
    return {"seconds": seconds, "peak": peak_memory_bytes()}


def _lora_seconds(name: str, weights: str, checkpointing: bool) -> float:
    model, step = lora(name, weights, checkpointing=checkpointing)
    loss = partial(loss_of, model, random_batch(model))
    marks = []
    for _ in range(REPEATS):
        step(loss, 1e-3)
        marks.append(clock())
    return quickest(marks)
