"""The speed of the integer forward pass, and the cost of a `qrge2` step."""

from typing import Any

from benchmarks.random_rows import forward_seconds, step_seconds
from benchmarks.runner import SMALL, Result, Runner
from benchmarks.tables import Cells
from hf_quzo import load_model

ROWS = {
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
    "int8, float activations": {"weights": "int8", "activations": "float"},
    "int8, the paper's rule (`pending_rank=0`)": {"weights": "int8", "pending_rank": 0},
}


def measure(runner: Runner, row: dict[str, Any]) -> Cells:
    timed = runner.run(time_passes, **row)
    yield "a forward pass, speed over fp32", f"{timed['fp32'] / timed['forward']:.2f}"
    yield "a `qrge2` step over two forward passes", f"{timed['step'] / timed['forward'] / 2:.2f}"


def time_passes(weights: str, activations: str = "int8", model: str = SMALL, **settings: Any) -> Result:
    quantized = load_model(model, weights, activations=activations)
    return {
        "fp32": forward_seconds(load_model(model, "none")),
        "forward": forward_seconds(quantized),
        "step": step_seconds(quantized, estimator="qrge2", **settings),
    }
