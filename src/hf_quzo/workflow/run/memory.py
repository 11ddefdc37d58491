"""Peak memory: as measured, and as predicted from a model's config."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch

from hf_quzo.estimators import ProbeConfig
from hf_quzo.modeling.batch_sizes import activation_bytes, cache_bytes, layer_shapes, tokens_at_once
from hf_quzo.modeling.decoding import TOKENS_IN_A_PASS
from hf_quzo.modeling.loading import default_dtype
from hf_quzo.modeling.recipes import plan_modules
from hf_quzo.modeling.rows import DEVICE_FACTOR, TOKENS_AT_ONCE
from hf_quzo.modeling.structure import body_of
from hf_quzo.quant.fitting import stored_grid
from hf_quzo.quant.grids import grid_named

if TYPE_CHECKING:
    from hf_quzo.workflow.run.job import Job

WORKING_MEMORY = 150 * 2**20  # plotting, metrics, loading and what the allocator holds back
_STATE_A_FEATURE = 1_000  # bytes for each input and output of a tuned layer: factors, moments and the whitening


def peak_of(job: "Job") -> int:
    every = job.train_rows + job.held_out_rows
    longest = max(row.length * row.sequences for row in every)
    new_tokens = job.scorer.new_tokens(job.held_out_rows)
    written = 0
    if new_tokens:
        length = max(len(row.context.before) for row in job.held_out_rows) + new_tokens
        fitting = max(tokens_at_once(job.skeleton, writes=True) // length, 1)
        written = length * min(fitting, job.eval_batch_size, len(job.held_out_rows))
    rows = job.usual_config.per_device_train_batch_size
    tokens = tokens_of_a_pass(rows, longest) if job.takes_parts else rows * longest
    return predicted_peak(job.skeleton, job.usual_config.weights, tokens, written)


def tokens_of_a_pass(rows: int, length: int) -> int:
    """Of a step that takes its batch in parts."""
    usual = TOKENS_AT_ONCE * (DEVICE_FACTOR if torch.cuda.is_available() else 1)
    return min(rows * length, max(usual, length))


def predicted_peak(model: Any, weights: str | None, tokens: int, written: int = 0) -> int:
    """On a CPU, the libraries count too.

    Args:
        model: Its skeleton.
        weights: The grid that a float model is to be quantized to.
        tokens: In the largest pass of a step.
        written: In the largest batch of prompts with their answers, if the run writes any.
    """
    config = model.config
    saved = getattr(config, "quantization_config", None) or {}
    dtype = None if saved else default_dtype(config)
    size = (dtype or config.dtype or torch.float32).itemsize
    plan = saved.get("modules") or plan_modules(model, grid_named(weights or "int8").name)
    stored = saved.get("file_bytes") or _stored_bytes(model, plan, size)
    writing = written * cache_bytes(model) + min(written, TOKENS_IN_A_PASS) * activation_bytes(model)
    libraries = 0 if torch.cuda.is_available() else psutil.Process().memory_info().rss + WORKING_MEMORY
    return int(stored + max(_step_bytes(model, tokens), writing) + libraries)


def _step_bytes(model: Any, tokens: int) -> float:
    """A pass's activations, the tuned blocks' inputs in half precision, and the estimator's state."""
    depth = ProbeConfig().depth
    width = model.get_input_embeddings().weight.shape[1]
    inputs = 2 * width * depth * model.config.get_text_config().num_hidden_layers
    features = depth * sum(map(sum, layer_shapes(model)))
    return tokens * (activation_bytes(model) + inputs) + _STATE_A_FEATURE * features


def _stored_bytes(model: Any, plan: dict[str, str], float_size: int) -> float:
    grids = {body_of(model).get_submodule(name): stored_grid(grid) for name, grid in plan.items()}
    if model.get_input_embeddings() in grids:
        grids[model.get_output_embeddings()] = grids[model.get_input_embeddings()]
    sizes = {
        parameter: _bytes_per_weight(grid, float_size)
        for module, grid in grids.items()
        for parameter in module.parameters()
        if parameter.ndim > 1
    }
    return sum(parameter.numel() * sizes.get(parameter, float_size) for parameter in model.parameters())


def _bytes_per_weight(grid: Any, float_size: int) -> float:
    """A GGUF block of 32 has one or two half-precision numbers, and a group of quanto's about 128 has two floats."""
    if grid.gguf_type:
        return grid.bits / 8 + (4 if grid.affine else 2) / 32
    return grid.bits / 8 + (2 * float_size / 128 if grid.affine else 0)


def peak_memory_bytes() -> int:
    """The most that this process has held: of the GPU's memory if it uses one, and otherwise of the machine's."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    if sys.platform == "linux":  # where getrusage would also count the parent's peak
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else psutil.Process().memory_info().rss
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
