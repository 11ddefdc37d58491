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

LONGEST_LINE = 512  # tokens of branches side by side, whose attention mask grows with the square of it
CACHE_NAMES = {"cache", "past_key_values"}  # which one depends on the release of transformers


class Branch(NamedTuple):
    trunk: tuple[int, ...]  # the tokens before it
    tokens: tuple[int, ...]


def can_branch(model: Any) -> bool:
    """Branches lie side by side under a mask, which a recurrence, a convolution or ALiBi would not obey."""
    blocks, takes = find_blocks(model), inspect.signature(top_stack_of(model).forward).parameters
    if blocks is None or "position_ids" not in takes or not takes.keys() & CACHE_NAMES:
        return False
    return all(map(shareable_attention, blocks))


def run_branches(
    model: Any, branches: Sequence[Branch], steered: Callable[[Tensor], AbstractContextManager[Any]]
) -> Tensor:
    """The body's output at every token of the branches, in their order. No gradient passes through a trunk.

    The branches run inside `steered(owners)`, where `owners` has the number of the branch at each (line, place).
    """
    body, lines = top_stack_of(model), _lines(branches)

    def table(values: list[list[int]], padding: int = 0) -> Tensor:
        rows = [torch.tensor(row or [padding]) for row in values]
        return pad_sequence(rows, True, padding).to(model.get_input_embeddings().weight.device)

    trunks = [list(branches[line[0]].trunk) for line in lines]
    in_trunk = table([[1] * len(trunk) for trunk in trunks]).bool()
    cached = {min(inspect.signature(body.forward).parameters.keys() & CACHE_NAMES): DynamicCache(), "use_cache": True}
    with torch.no_grad(), skipping_padding(body, in_trunk):
        body(input_ids=table(trunks), **cached)

    owners = table([[index for index in line for _ in branches[index].tokens] for line in lines], -1)
    depths = table([[depth for index in line for depth in range(len(branches[index].tokens))] for line in lines])
    tokens = table([[token for index in line for token in branches[index].tokens] for line in lines])
    positions, real = in_trunk.sum(1, keepdim=True) + depths, owners >= 0
    mask = _mask(model, in_trunk, owners, positions)
    with steered(owners), skipping_padding(body, real):
        output = body(input_ids=tokens, attention_mask=mask, position_ids=positions, **cached)
    return output.last_hidden_state[real][owners[real].argsort(stable=True)]


def _lines(branches: Sequence[Branch]) -> list[list[int]]:
    """The numbers of the branches, in groups that share a trunk."""
    lines, latest, lengths = list[list[int]](), dict[tuple[int, ...], list[int]](), dict[tuple[int, ...], int]()
    for index, (trunk, tokens) in enumerate(branches):
        if trunk not in latest or lengths[trunk] + len(tokens) > LONGEST_LINE:
            latest[trunk], lengths[trunk] = [], 0
            lines.append(latest[trunk])
        latest[trunk].append(index)
        lengths[trunk] += len(tokens)
    return lines


def _mask(model: Any, in_trunk: Tensor, owners: Tensor, positions: Tensor) -> Tensor | dict[str, Tensor]:
    """A token sees its trunk and its own branch so far. A model with several kinds of block takes one for each."""
    config, width = model.config.get_text_config(), owners.shape[1]
    related = torch.cat([in_trunk[:, None].expand(-1, width, -1), owners[:, :, None] == owners[:, None]], 2)
    distances = positions[:, :, None] - torch.cat([in_trunk.cumsum(1) - 1, positions], 1)[:, None]

    def within(window: int | None) -> Tensor:
        seen = related & (distances >= 0) & (distances < (window or 2**30))
        return torch.zeros_like(seen, dtype=model.dtype).masked_fill_(~seen, torch.finfo(model.dtype).min)[:, None]

    window, kinds = getattr(config, "sliding_window", None), set(getattr(config, "layer_types", None) or ())
    if len(kinds) > 1:
        return {kind: within(window if kind == "sliding_attention" else None) for kind in kinds}
    return within(None if kinds == {"full_attention"} else window)
