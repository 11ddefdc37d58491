"""Steps in at the attention of one block, through transformers' `AttentionInterface`."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from hf_quzo.modeling.structure import replaced
from hf_quzo.quant.kernels import attention as kernel

NAME = "hf_quzo"
# (module, query, key, value, mask, **options) to (output, weights), as `AttentionInterface` has it
Attention = Callable[..., tuple[Tensor, Any]]


def _dispatch(module: Any, *args: Any, **options: Any) -> tuple[Tensor, Any]:
    """The stand-in travels in the module's own copy of the config, so no other model is touched."""
    attend, original = module.config.stand_in
    with replaced(module, "config", original):
        return attend(module, *args, **options)


AttentionInterface.register(NAME, _dispatch)


def attention_modules(block: nn.Module) -> list[Any]:
    """Those that look their attention function up by name."""
    return [module for module in block.modules() if _looks_attention_up(module)]


def _looks_attention_up(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@contextlib.contextmanager
def attending_with(modules: list[Any], attend: Attention) -> Iterator[None]:
    """Within the context, `modules` call `attend` in place of their own attention function."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            config = copy.copy(module.config)
            vars(config).update(_attn_implementation_internal=NAME, stand_in=(attend, module.config))
            stack.enter_context(replaced(module, "config", config))
        yield


def own_attention(module: Any, *, any_mask: bool = False) -> Attention:
    """What the module uses by itself. With `any_mask`, the nearest function that takes an arbitrary mask."""
    name = module.config._attn_implementation
    if name in (None, "eager"):
        return sys.modules[type(module).forward.__module__].eager_attention_forward
    return AttentionInterface()["sdpa" if any_mask else name]


@dataclass
class Watching:
    """For `attending_with`: the module's own attention, whose keys, values, mask and options `see` is shown."""

    see: Callable[[Any, Tensor, Tensor, Any, dict[str, Any]], None]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        self.see(module, key, value, mask, options)
        return own_attention(module)(module, query, key, value, mask, **options)


def stand_in_of(module: Any) -> Attention | None:
    """Within an attention function, the one that was set before it and that `own_attention` leads to."""
    return vars(module.config).get("stand_in", [None])[0]


def suits_kernel(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether the attention that these arguments ask for is the plain one, on a CPU that has our kernel."""
    is_plain = not options.get("dropout") and options.get("softcap") is None
    return is_plain and kernel.can_attend(query, value)


def attend_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, sequences: kernel.Sequences, options: dict[str, Any]
) -> Tensor:
    """For one row, with the shapes that an attention function takes and gives."""
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return kernel.attend(query, key, value, sequences, scale, options.get("sliding_window"))[None]


def visible_keys(
    module: Any, key: Tensor, mask: Tensor | None, rows: Tensor, positions: Tensor, options: Any
) -> Tensor:
    """A (tokens, keys) mask of what the tokens at (rows, positions) attend to, in self-attention.

    Args:
        module: The attention module.
        key: Its keys, as (batch, heads, tokens, head size).
        mask: What its attention function was given: 4-D, a 2-D mask of padding, or None.
        rows: Each token's row in the batch.
        positions: Each token's place in its row.
        options: The attention function's keyword arguments.
    """
    length = key.shape[2]
    if mask is not None and mask.ndim == 4:
        return _allowed(mask.expand(len(key), -1, length, -1)[rows, 0, positions, :length])
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    last = positions if causal else torch.full_like(positions, length)
    visible = torch.arange(length, device=key.device) <= last[:, None]
    return visible if mask is None else visible & mask[rows].bool()


def _allowed(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask.bool()
