"""Runs each block on a batch's distinct tokens alone: no padding, and a start that rows share only once.

In a causal model a token's state depends on nothing after it, so a template, a system prompt or a question under
several options gives the same states in every row. Attention still sees whole rows, so the results are the same.
On a CPU our kernel reads those rows where the distinct tokens lie.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.modeling.attention import (
    Watching,
    attend_by_kernel,
    attending_with,
    attention_modules,
    own_attention,
    stand_in_of,
    suits_kernel,
)
from hf_quzo.modeling.blocks import by_token, find_blocks, hidden_of, with_hidden, wrapping
from hf_quzo.modeling.structure import body_of, replaced, without_peft
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.kernels.attention import Sequences
from hf_quzo.quant.linear import QuantLinear, skipping_padding

# Those whose blocks are known to treat each token alone, outside the attention function. Others only skip padding.
CAUSAL_FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "granite", "phi3"),
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox"),
)
ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta")


@dataclass
class Packing:
    kept: Tensor  # the distinct tokens, as indices into the flattened batch
    place: Tensor  # (batch, tokens): which of those stands for each. Padding takes any.
    sequences: Sequences | None = None  # the rows, if their padding is all that their attention mask adds

    def pack(self, values: Tensor) -> Tensor:
        """From (batch, tokens, ...) to (1, distinct tokens, ...)."""
        if len(self.kept) == self.place.numel():
            return values.flatten(0, 1)[None]
        return values.flatten(0, 1).index_select(0, self.kept.to(values.device))[None]

    def unpack(self, values: Tensor) -> Tensor:
        if len(self.kept) == self.place.numel():
            return values.squeeze(0).unflatten(0, self.place.shape)
        return values.squeeze(0).index_select(0, self.place.flatten().to(values.device)).unflatten(0, self.place.shape)


def find_packing(inputs: Mapping[str, Tensor], causal: bool) -> Packing:
    """Two tokens of a causal model are the same if all its inputs are, up to and including them."""
    ids = inputs["input_ids"].cpu()
    real = inputs.get("attention_mask", torch.ones_like(ids)).cpu().bool().flatten()
    same_as = torch.arange(ids.numel()).view(ids.shape)
    if causal:
        tokens = torch.stack([part.cpu().long().expand(ids.shape) for part in inputs.values()], 2)
        _, ranks = tokens.flatten(1).unique(dim=0, return_inverse=True)
        order = ranks.argsort(stable=True)  # in which rows that start alike are neighbours
        has_diverged = (tokens[order] != tokens[order.roll(1)]).any(2).cumsum(1).bool()  # from the row before
        first_alike = torch.arange(len(ids))[:, None].where(has_diverged, 0).cummax(0).values
        same_as[order] = same_as[order].gather(0, first_alike)
    is_kept = real & (same_as.flatten() == torch.arange(ids.numel()))
    place_among_kept = (is_kept.cumsum(0) - 1).clamp(min=0)
    packing = Packing(kept=is_kept.nonzero()[:, 0], place=place_among_kept[same_as])
    real = real.view(ids.shape)
    if _is_one_sequence_each(real, inputs.get("position_ids")):
        packing.sequences = Sequences.of(packing.place[real], real.sum(1), is_kept.view(ids.shape).sum(1), causal)
    return packing


def _is_one_sequence_each(real: Tensor, positions: Tensor | None) -> bool:
    """A hole in a row would count towards a sliding window, and positions that start again mark another text."""
    follows_real = real.roll(1, 1)
    follows_real[:, :1] = False
    if ((real & ~follows_real).sum(1) > 1).any():
        return False
    if positions is None:
        return True
    jumps = positions.cpu().diff(dim=1) != 1
    return not (jumps & (real & follows_real)[:, 1:]).any()


def packing_of(block: Any) -> Packing | None:
    """That of the tokens which the block's layers are seeing now."""
    return vars(block).get("packing")


@contextlib.contextmanager
def unpacked(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Within the context, these blocks' layers see every token of a batch in its place."""
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(replaced(block, "stays_unpacked", True))
        yield


@contextlib.contextmanager
def computing_less(model: nn.Module, inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """For one pass over these inputs. Outputs at padding are not meaningful."""
    packing = _useful_packing(without_peft(model).config, inputs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(skipping_padding(body_of(model), inputs.get("attention_mask")))
        if packing is not None:
            for block in find_blocks(model) or ():
                stack.enter_context(wrapping(block, partial(_run_packed, block, packing), innermost=True))
        yield


def _useful_packing(config: Any, inputs: Mapping[str, Tensor]) -> Packing | None:
    """None if packing is not known to be exact for this model and these inputs, or would save nothing."""
    causal = config.model_type in CAUSAL_FAMILIES and not getattr(config, "use_bidirectional_attention", False)
    if not causal and config.model_type not in ENCODER_FAMILIES:
        return None
    if config._attn_implementation not in ("sdpa", "eager"):
        return None
    if "input_ids" not in inputs or any(part.ndim != 2 for part in inputs.values()):
        return None
    packing = find_packing(inputs, causal and getattr(config, "is_causal", True))
    is_turned_round = not getattr(config, "is_causal", True) if causal else getattr(config, "is_decoder", False)
    if is_turned_round:  # its mask is then the model's to make
        packing.sequences = None
    has_kernel = packing.sequences is not None and inputs["input_ids"].is_cpu and bool(cpu.lanes())
    saves_work = has_kernel or len(packing.kept) < packing.place.numel()
    return packing if saves_work and len(packing.kept) else None


def _run_packed(
    block: nn.Module, packing: Packing, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if hidden.shape[:2] != packing.place.shape or needs_every_token(block):
        return forward(hidden, *args, **kwargs)
    packed = partial(by_token, packing.pack, packing.place.shape)
    args = tuple(map(packed, args))
    kwargs = {name: packed(value) for name, value in kwargs.items()}
    with attending_with(attention_modules(block), partial(_attend, packing)), replaced(block, "packing", packing):
        output = forward(packing.pack(hidden), *args, **kwargs)
    return with_hidden(output, packing.unpack(hidden_of(output)))


def needs_every_token(block: nn.Module) -> bool:
    """In training, dropout sets equal tokens apart and checkpointing runs the block again later. An estimator may
    perturb each row in its own way."""
    is_perturbed = any(isinstance(part, QuantLinear) and part.override for part in block.modules())
    return block.training or is_perturbed or "stays_unpacked" in vars(block)


def _attend(packing: Packing, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    def in_rows(heads: Tensor) -> Tensor:
        return packing.unpack(heads.transpose(1, 2)).transpose(1, 2)

    stand_in = stand_in_of(module)
    sequences = packing.sequences
    if sequences is not None and isinstance(stand_in, Watching | None) and suits_kernel(query, value, options):
        if stand_in is not None:
            stand_in.see(module, in_rows(key.detach()), in_rows(value.detach()), mask, options)
        return attend_by_kernel(query, key, value, sequences, options), None
    output = own_attention(module)(module, in_rows(query), in_rows(key), in_rows(value), mask, **options)[0]
    return packing.pack(output), None
