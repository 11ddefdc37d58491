"""A row of tokens, and where its loss begins."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Row(NamedTuple):
    """Tokens from the index `start` on are predicted, each from those before it."""

    ids: list[int]
    start: int


def rows_of(inputs: Mapping[str, Any], scored: Tensor) -> list[Row]:
    """The rows of a batch, without padding. `scored` marks the positions whose output enters the loss."""
    real = inputs.get("attention_mask", torch.ones_like(scored)).bool()
    rows = []
    for ids, is_real, is_scored in zip(inputs["input_ids"], real, scored, strict=True):
        places = is_scored[is_real].nonzero()
        if len(places):
            rows.append(Row(ids[is_real].tolist(), int(places[0]) + 1))
    return rows
