"""The keys and values of rows that are being written, and attention to them."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hf_quzo.modeling.attention import attend_by_kernel, own_attention, suits_kernel
from hf_quzo.quant.kernels.attention import Sequences

_GAP = 32  # between tokens; at a distance that is a power of 2, they would evict each other from a CPU's cache


class Span(NamedTuple):
    """Consecutive tokens of one row."""

    row: int
    start: int
    stop: int
    source: int | None = None  # a row whose tokens before `start` are this one's too


class KVCache:
    """Each token is stored once, in the order of arrival, and each row lists the places of its own.

    The model is given one row of tokens. Before each pass, `expect` says whose they are.

    Args:
        rows: How many there are.
        longest: The most tokens that a row can come to.
        capacity: The tokens to make room for at first.
        dtype: To store them in.
    """

    def __init__(self, rows: int, longest: int, capacity: int, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._places = np.zeros((rows, longest), np.int64)
        self._capacity = capacity
        self._new = slice(0, 0)  # the places of this pass's tokens
        self._stored: dict[nn.Module, Tensor] = {}  # as (2, heads, tokens, head size)

    def expect(self, spans: list[Span]) -> None:
        place = self._new.stop
        for row, start, stop, source in spans:
            if source is not None:
                self._places[row, :start] = self._places[source, :start]
            self._places[row, start:stop] = range(place, place + stop - start)
            place += stop - start
        self._new = slice(self._new.stop, place)
        if place > self._capacity:
            self._capacity = max(place, self._capacity * 3 // 2)
        self._spans = spans
        starts, stops = torch.tensor([(span.start, span.stop) for span in spans]).T
        tokens = np.concatenate([self._places[span.row, : span.stop] for span in spans])
        self._sequences = Sequences.of(torch.from_numpy(tokens), stops, stops - starts)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> Any:
        """An attention function, as `attending_with` takes it."""
        stored = self._with_room(module, key)
        stored[:, :, self._new] = torch.cat([key, value])
        if stored.dtype != torch.bfloat16 and suits_kernel(query, value, options):
            return attend_by_kernel(query, stored[:1], stored[1:], self._sequences, options), None
        groups = [list(group) for _, group in itertools.groupby(self._spans, lambda span: span.stop - span.start)]
        queries = query.split([sum(span.stop - span.start for span in group) for group in groups], 2)
        outputs = [self._attend_as_batch(module, *pair, options) for pair in zip(groups, queries, strict=True)]
        return torch.cat(outputs)[None], None

    def _with_room(self, module: nn.Module, key: Tensor) -> Tensor:
        old = self._stored.get(module)
        if old is None or old.shape[2] < self._capacity:
            _, heads, _, size = key.shape
            tokens = key.new_empty(self._capacity, 2 * heads * size + _GAP, dtype=self._dtype)[:, :-_GAP]
            self._stored[module] = tokens.unflatten(1, (2, heads, size)).permute(1, 2, 0, 3)
            if old is not None:
                self._stored[module][:, :, : self._new.start] = old[:, :, : self._new.start]
        return self._stored[module]

    def _attend_as_batch(self, module: Any, spans: list[Span], query: Tensor, options: dict[str, Any]) -> Tensor:
        """By the module's own function, for spans of one size. Returns (tokens, heads, head size)."""
        length = max(span.stop for span in spans)
        places = torch.from_numpy(self._places[[span.row for span in spans], :length])
        keys, values = self._stored[module][:, :, places.to(query.device)].transpose(1, 2).to(query.dtype)
        positions = torch.tensor([range(span.start, span.stop) for span in spans], device=query.device)
        distances = positions[:, None, :, None] - torch.arange(length, device=query.device)
        is_hidden = (distances < 0) | (distances >= (options.get("sliding_window") or length))
        mask = torch.where(is_hidden, -torch.inf, 0.0).to(query.dtype)
        queries = query[0].unflatten(1, positions.shape).transpose(0, 1)
        return own_attention(module)(module, queries, keys, values, mask, **options)[0].flatten(0, 1)
