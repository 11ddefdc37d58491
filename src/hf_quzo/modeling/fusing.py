"""Hands a model's norms, rotations and gated activations to the CPU's kernels. Its modules and their hooks stay.

transformers gives most families their own copies of Llama's functions, so these are recognised by their code. Whatever
differs at all is left as it is.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from hf_quzo.quant.kernels import tokenwise
from hf_quzo.quant.randomness import Stream

_ROTATION = "apply_rotary_pos_emb"


def fuse(model: nn.Module) -> None:
    """Without the kernels, on another device or in half precision, the modules go on computing as they did."""
    for module in model.modules():
        kind: Any = type(module)
        forward = _fused_forward(kind)
        if forward is not None and "forward" not in vars(module):
            module.forward = functools.partial(forward, module)


@functools.cache
def _fused_forward(kind: Any) -> Callable[..., Any] | None:
    # Not at the top: this module may be imported from within transformers' own imports.
    from transformers.models.llama import modeling_llama as llama

    if _has_same_code(kind.forward, llama.LlamaRMSNorm.forward):
        return _normalise
    if _has_same_code(kind.forward, llama.LlamaMLP.forward):
        return _gated_mlp
    forward = inspect.unwrap(kind.forward)
    if not isinstance(forward, FunctionType) or _ROTATION not in forward.__code__.co_names:
        return None
    return _attend if _rotates_halves(forward.__globals__.get(_ROTATION)) else None


def _has_same_code(*functions: Any) -> bool:
    if not all(isinstance(function, FunctionType) for function in functions):
        return False
    codes = (function.__code__ for function in functions)
    first, second = ((code.co_code, code.co_names, code.co_consts) for code in codes)
    return first == second


def _rotates_halves(rotate: Any) -> bool:
    """Tried out, since it is often wrapped. Some families pair neighbours instead, or take other arguments."""
    stream = Stream("rotation")
    q, k = stream.normal((2, 1, 2, 3, 16))
    cos, sin = stream.normal((2, 1, 3, 16))
    try:
        found = rotate(q, k, cos, sin)
        expected = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k))
        return all(torch.allclose(*pair, atol=1e-5) for pair in zip(found, expected, strict=True))
    except (TypeError, ValueError, LookupError, RuntimeError):
        return False


def _normalise(module: Any, hidden_states: Tensor) -> Tensor:
    gain = module.weight
    if not tokenwise.suits(hidden_states, gain) or gain.ndim != 1:
        return type(module).forward(module, hidden_states)
    return tokenwise.rms_norm(hidden_states, gain, module.variance_epsilon)


def _gated_mlp(module: Any, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    activation = module.act_fn
    is_plain = type(activation) in (nn.SiLU, SiLUActivation) and not activation._forward_hooks
    hidden = tokenwise.gated(gate, up) if is_plain and tokenwise.suits(gate, up) else activation(gate) * up
    del gate, up
    return module.down_proj(hidden)


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    kind: Any = type(module)
    return _with_our_rotation(kind)(module, *args, **kwargs)


@functools.cache
def _with_our_rotation(kind: Any) -> Callable[..., Any]:
    """The class's own `forward`, over a copy of its globals. Patching those would reach every other model too."""
    own = inspect.unwrap(kind.forward)
    names = own.__globals__ | {_ROTATION: functools.partial(_rotate, own.__globals__[_ROTATION])}
    forward = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return forward


def _rotate(own: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
    is_usual = not more and not options and q.ndim == k.ndim == 4 and cos.ndim == 3 and not cos.requires_grad
    if not (is_usual and tokenwise.suits(q, cos, 2) and tokenwise.suits(k, sin, 2)):
        return own(q, k, cos, sin, *more, **options)
    q, k = (tokenwise.rotated(heads.transpose(1, 2), cos, sin).transpose(1, 2) for heads in (q, k))
    return q, k
