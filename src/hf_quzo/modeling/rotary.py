"""Keeps rotary frequencies in float32. Rounded to bfloat16, they are off by whole turns on a long row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_frequencies(model: nn.Module) -> None:
    """From now on, `model.to(dtype)` leaves them as they are."""
    for module in filter(_frequencies, model.modules()):
        vars(module)["_apply"] = partial(_move_only, module)


def restore_frequencies(model: nn.Module) -> None:
    """Computes anew any that have been rounded already."""
    for module in model.modules():
        rounded = {name: old for name, old in _frequencies(module).items() if old.dtype.itemsize < 4}
        if rounded and hasattr(module, "config"):
            with torch.device("cpu"):
                fresh = _frequencies(type(module)(module.config))
            module._buffers.update({name: fresh[name].to(old.device) for name, old in rounded.items()})


def _frequencies(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: values for name, values in module._buffers.items() if name.endswith("inv_freq") and values is not None
    }


def _move_only(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    before = _frequencies(module)
    type(module)._apply(module, *args, **kwargs)
    for name, moved in _frequencies(module).items():
        if moved.dtype != before[name].dtype:
            module._buffers[name] = before[name].to(moved.device)
    return module
