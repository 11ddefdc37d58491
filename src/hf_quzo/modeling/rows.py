"""A batch, row by row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_quzo.prefixes import shared_length

TOKENS_AT_ONCE = 1024  # a CPU is no quicker on more
FEATURES_AT_ONCE = 2**22  # tokens, with padding and shared starts, times the model's width
DEVICE_FACTOR = 16  # how much more an accelerator takes


def row_sums(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """For each of `count` rows, the sum of those `values` that `rows` assigns to it."""
    # Summed along a dense table, because index_add's order, and so its rounding, varies on a GPU.
    own = rows.to(values.device) == torch.arange(count, device=values.device)[:, None]
    return values.where(own, 0).sum(1)


def up_to_last(scored: Tensor) -> Tensor:
    """Each row's tokens up to its last scored one, which leaves out the padding after it."""
    return scored.flip(1).cumsum(1).flip(1).bool()


def row_groups(rows: Sequence[Sequence[int]], model: Any) -> list[list[int]]:
    """The indices of rows of tokens, in groups that are small enough to go through the model at once.

    A start that all rows share is computed once for each group, so a long one allows as many tokens after it.
    """
    factor = 1 if model.device.type == "cpu" else DEVICE_FACTOR
    shared = shared_length(*rows)
    most_tokens = max(TOKENS_AT_ONCE * factor, shared)
    most_padded = FEATURES_AT_ONCE * factor // model.config.get_text_config().hidden_size
    groups: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        joined = [*groups[-1], index] if groups else []
        tokens = sum(len(rows[member]) - shared for member in joined)
        if joined and tokens <= most_tokens and len(joined) * len(rows[joined[0]]) <= most_padded:
            groups[-1] = joined
        else:
            groups.append([index])
    return [sorted(group) for group in groups]


def right_padded_rows(inputs: Mapping[str, Any]) -> list[list[int]] | None:
    """A batch's tokens without the padding. None if it has no tokens, or any padding that does not end a row."""
    ids = inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return None
    if mask is None:
        return ids.tolist()
    if mask.shape != ids.shape or not torch.equal(up_to_last(mask.bool()), mask.bool()) or not mask[:, 0].all():
        return None
    return [row[:length] for row, length in zip(ids.tolist(), mask.bool().sum(1).tolist(), strict=True)]
