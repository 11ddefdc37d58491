"""The loop of `pending.round_pending` on a CPU, for grids of evenly spaced integers."""

import ctypes

import torch
from torch import Tensor

from hf_quzo.quant.grids import Grid
from hf_quzo.quant.kernels import cpu

COLUMNS_AT_ONCE = 16  # as native/feedback.h has it


class _Feedback(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("levels", "change", "scale", "noise", "inputs", "gains")),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "samples", "threads")),
        *((name, ctypes.c_float) for name in ("low", "high")),
        *((name, ctypes.c_int64) for name in ("changed", "clamped", "has_failed")),
    )


def suits(grid: Grid, change: Tensor) -> bool:
    return type(grid) is Grid and change.is_cpu and change.shape[1] % COLUMNS_AT_ONCE == 0 and bool(cpu.lanes())


def by_column(samples: Tensor) -> Tensor:
    """The inputs or the gains, as the kernel reads them."""
    return torch.nn.functional.pad(samples.T.float(), (0, -len(samples) % cpu.STRIP)).contiguous()


def round_with_feedback(
    grid: Grid, levels: Tensor, change: Tensor, scale: Tensor, noise: Tensor, inputs: Tensor, gains: Tensor
) -> tuple[int, int]:
    """Moves the contiguous fp32 `levels` in place. Returns how many changed and how many were clamped."""
    operands = [part.float().contiguous() for part in (change, scale, noise)]
    sizes = (*levels.shape, inputs.shape[1], torch.get_num_threads())
    job = _Feedback(*cpu.addresses(levels, *operands, inputs, gains), *sizes, grid.low, grid.high)
    cpu.run(f"round_with_feedback_{cpu.lanes()[-1]}", job)
    return job.changed, job.clamped
