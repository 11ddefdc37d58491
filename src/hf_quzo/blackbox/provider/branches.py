"""Runs many short branches after a text that the model reads only once."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hf_quzo.modeling.blocks import find_blocks, shareable_attention
from hf_quzo.modeling.structure import top_stack_of
from hf_quzo.quant.linear import skipping_padding

MAX_LINE = 512  # tokens of branches side by side, whose attention mask grows with the square of it
CACHE_NAMES = {"cache", "past_key_values"}  # which one depends on the release of transformers


class Branch(NamedTuple):
    trunk: tuple[int, ...]  # the tokens before it
    tokens: tuple[int, ...]


def can_branch(model: Any) -> bool:
    """Branches lie side by side under a mask, which a recurrence, a convolution or ALiBi would not obey."""
    blocks = find_blocks(model)
    arguments = inspect.signature(top_stack_of(model).forward).parameters
    if blocks is None or "position_ids" not in arguments or CACHE_NAMES.isdisjoint(arguments):
        return False
    return all(map(shareable_attention, blocks))


def run_branches(
    model: Any, branches: Sequence[Branch], steered: Callable[[Tensor], AbstractContextManager[Any]]
) -> Tensor:
    """The body's output at every token of the branches, in their order. No gradient passes through a trunk.

    The branches run inside `steered(owners)`, where `owners` has the number of the branch at each (line, place).
    """
    body = top_stack_of(model)
    lines = _lines(branches)
    device = model.get_input_embeddings().weight.device

    def padded(values: list[list[int]], padding: int = 0) -> Tensor:
        rows = [torch.tensor(row or [padding]) for row in values]
        return pad_sequence(rows, batch_first=True, padding_value=padding).to(device)

    trunks = [list(branches[line[0]].trunk) for line in lines]
    in_trunk = padded([[1] * len(trunk) for trunk in trunks]).bool()
    cache_name = min(CACHE_NAMES.intersection(inspect.signature(body.forward).parameters))
    cached = {cache_name: DynamicCache(), "use_cache": True}
    with torch.no_grad(), skipping_padding(body, in_trunk):
        body(input_ids=padded(trunks), **cached)

    owners = padded([[index for index in line for _ in branches[index].tokens] for line in lines], -1)
    depths = padded([[depth for index in line for depth in range(len(branches[index].tokens))] for line in lines])
    tokens = padded([[token for index in line for token in branches[index].tokens] for line in lines])
    positions = in_trunk.sum(1, keepdim=True) + depths
    in_branch = owners >= 0
    mask = _mask(model, in_trunk, owners, positions)
    with steered(owners), skipping_padding(body, in_branch):
        output = body(input_ids=tokens, attention_mask=mask, position_ids=positions, **cached)
    order = owners[in_branch].argsort(stable=True)
    return output.last_hidden_state[in_branch][order]


def _lines(branches: Sequence[Branch]) -> list[list[int]]:
    """The numbers of the branches, in groups that share a trunk."""
    lines: list[list[int]] = []
    open_lines: dict[tuple[int, ...], list[int]] = {}
    lengths: dict[tuple[int, ...], int] = {}
    for index, (trunk, tokens) in enumerate(branches):
        if trunk not in open_lines or lengths[trunk] + len(tokens) > MAX_LINE:
            open_lines[trunk] = []
            lengths[trunk] = 0
            lines.append(open_lines[trunk])
        open_lines[trunk].append(index)
        lengths[trunk] += len(tokens)
    return lines


def _mask(model: Any, in_trunk: Tensor, owners: Tensor, positions: Tensor) -> Tensor | dict[str, Tensor]:
    """A token sees its trunk and its own branch so far. A model with several kinds of block takes one for each."""
    sees_trunk = in_trunk[:, None].expand(-1, owners.shape[1], -1)
    same_branch = owners[:, :, None] == owners[:, None]
    related = torch.cat([sees_trunk, same_branch], 2)
    key_positions = torch.cat([in_trunk.cumsum(1) - 1, positions], 1)
    distances = positions[:, :, None] - key_positions[:, None]

    def within(window: int | None) -> Tensor:
        seen = related & (distances >= 0)
        if window:
            seen &= distances < window
        return torch.zeros_like(seen, dtype=model.dtype).masked_fill_(~seen, torch.finfo(model.dtype).min)[:, None]

    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or ())
    if len(kinds) > 1:
        return {kind: within(window if kind == "sliding_attention" else None) for kind in kinds}
    return within(None if kinds == {"full_attention"} else window)
