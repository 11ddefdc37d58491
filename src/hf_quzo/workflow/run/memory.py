"""Peak memory: as measured, and as predicted from a model's config."""

import re
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from hf_quzo.modeling.batch_sizes import activation_bytes
from hf_quzo.modeling.loading import default_dtype, skeleton
from hf_quzo.modeling.recipes import plan_modules
from hf_quzo.modeling.structure import body_of
from hf_quzo.quant.fitting import stored_grid
from hf_quzo.quant.grids import grid_named

WORKING_MEMORY = 200 * 2**20  # plotting, metrics, loading and what the allocator holds back


def predicted_peak(config: Any, weights: str | None, tokens: int, generated: int = 0) -> int:
    """For a batch of `tokens`, padding included, that may go on to generate more. On a CPU, libraries count too."""
    saved = getattr(config, "quantization_config", None) or {}
    dtype = None if saved else default_dtype(config)
    size = (dtype or config.dtype or torch.float32).itemsize
    model = skeleton(config)
    plan = saved.get("modules") or plan_modules(model, grid_named(weights or "int8").name)
    stored = saved.get("file_bytes") or _stored_bytes(model, plan, size)
    width = model.get_input_embeddings().weight.shape[1]
    activations = tokens * activation_bytes(model)
    text = config.get_text_config()
    key_share = (getattr(text, "num_key_value_heads", None) or text.num_attention_heads) / text.num_attention_heads
    cache = 2 * text.num_hidden_layers * width * key_share * size * (tokens + generated) if generated else 0
    libraries = 0 if torch.cuda.is_available() else psutil.Process().memory_info().rss + WORKING_MEMORY
    return int(stored + activations + cache + libraries)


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
