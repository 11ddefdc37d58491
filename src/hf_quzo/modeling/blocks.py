"""A model's stack of blocks, and the parts of a block."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from hf_quzo.modeling.attention import attention_modules
from hf_quzo.modeling.structure import replaced, top_stack_of, without_peft
from hf_quzo.quant.frozen import FrozenLinear
from hf_quzo.quant.linear import QuantLinear

_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_MIXER = re.compile("Attention|Mixer|Mamba|Conv|DeltaNet|Recurrent")


def find_blocks(model: nn.Module) -> nn.ModuleList | None:
    """The stack whose output the head reads, which in an encoder-decoder is the decoder's. None if there is none."""
    if (config := getattr(without_peft(model), "config", None)) is None:
        return None
    depths = [getattr(config.get_text_config(), name, None) for name in _DEPTHS]
    stacks = [part for part in top_stack_of(model).modules() if isinstance(part, nn.ModuleList) and len(part) in depths]
    return max(stacks, key=lambda stack: sum(1 for _ in stack.modules()), default=None)


def is_causal(blocks: nn.ModuleList, config: Any) -> bool:
    says_so = any(getattr(module, "is_causal", False) is True for module in blocks[0].modules())
    return says_so or config.is_encoder_decoder or type(config) not in MODEL_FOR_MASKED_LM_MAPPING


def residual_writers(blocks: nn.ModuleList, width: int, reads_an_encoder: bool = False) -> set[nn.Module]:
    """The last layer of each attention and MLP, whose output is added to the residual stream, and any adapter on it.

    Args:
        blocks: Those to look in.
        width: Of the residual stream.
        reads_an_encoder: Whether cross-attention runs. In a decoder that stands alone it never does.
    """
    writers: set[nn.Module] = set()
    for block in blocks:
        for name, sublayer in _sublayers(block):
            writer = _output_layer(sublayer, width)
            if writer is not None and (reads_an_encoder or name != "encoder_attn"):
                writers.add(writer)
    wrappers = {module for module in blocks.modules() if module._modules.get("base_layer") in writers}
    return writers | wrappers


def _output_layer(sublayer: nn.Module, width: int) -> nn.Module | None:
    fitting = {
        name: layer
        for name, layer in sublayer.named_modules()
        if isinstance(layer, QuantLinear | FrozenLinear) and layer.out_features == width
    }
    # Some modules declare their output projection before their others.
    names = [name for name in fitting if name.startswith(("o_proj", "out_proj"))] or list(fitting)
    return fitting[names[-1]] if names else None


def mixing_layers(block: nn.Module) -> set[nn.Module]:
    """Every module of those sublayers in which tokens see each other."""
    mixers = set(token_mixers(block))
    parts = [set(part.modules()) for _, part in _sublayers(block)]
    return {module for part in parts if part & mixers for module in part}


def token_mixers(block: nn.Module) -> list[nn.Module]:
    """The innermost modules in which tokens see each other: attention, or a recurrence or a convolution."""

    def mixes(module: nn.Module) -> bool:
        return bool(_MIXER.search(type(module).__name__)) and not type(module).__module__.startswith("torch.")

    inside = [module for module in block.modules() if module is not block and mixes(module)]
    return [module for module in inside if sum(map(mixes, module.modules())) == 1]


def shareable_attention(block: nn.Module) -> list[Any]:
    """The block's attention modules, if all its mixing is self-attention through transformers' interface."""
    modules = [module for module in attention_modules(block) if not module.config.is_encoder_decoder]
    return modules if set(token_mixers(block)) <= set(modules) else []


def hidden_of(output: Any) -> Tensor:
    """Some blocks return more than their hidden states."""
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, hidden: Tensor) -> Any:
    """A block's output, with other hidden states."""
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


def by_token(change: Callable[[Tensor], Tensor], shape: torch.Size, value: Any) -> Any:
    """An argument of a block, with `change` applied to what goes by token, such as the rotary angles.

    Args:
        change: Takes and returns a tensor that starts with the batch's and the tokens' dimensions.
        shape: The batch's (rows, tokens).
        value: The argument. One that does not go by token comes back as it is.
    """
    if isinstance(value, tuple):
        return tuple(by_token(change, shape, item) for item in value)
    if isinstance(value, Tensor) and value.ndim in (2, 3) and value.shape[:2] in ((1, shape[1]), shape):
        return change(value.expand(shape[0], *value.shape[1:]))
    return value


@dataclass
class _Wrapped:
    wrapper: Callable[..., Any]
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            args = (kwargs.pop("hidden_states"),)
        return self.wrapper(self.forward, *args, **kwargs)


def wrapping(
    block: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False
) -> contextlib.AbstractContextManager[None]:
    """The block runs as `wrapper(forward, hidden, *args, **kwargs)`: around earlier wrappers, unless `innermost`."""
    owner: Any = block
    while innermost and isinstance(owner.forward, _Wrapped):
        owner = owner.forward
    return replaced(owner, "forward", _Wrapped(wrapper, owner.forward))


def _sublayers(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in block.named_children():
        if isinstance(part, nn.ModuleList):
            yield from part.named_children()
        else:
            yield name, part
