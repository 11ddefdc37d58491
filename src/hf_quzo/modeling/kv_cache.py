"""The keys and values of rows that are being written, and attention to them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_quzo.modeling.attention import attend_by_kernel, own_attention, suits_kernel
from hf_quzo.quant.kernels.attention import Sequences

GROWTH = 64  # positions; most replies end long before their limit


class Span(NamedTuple):
    """Consecutive tokens of one row."""

    slot: int
    start: int
    stop: int
    follows_neighbour: bool  # whether all before it is to be copied from the slot before


class KVCache:
    """Each row has a slot, and the rows that are still being written have the first ones.

    The model is given one row of tokens. Before each pass, an `expect` method says whose they are.

    Args:
        rows: How many there are.
        longest_prompt: In tokens.
        limit: The most tokens that a row can come to.
    """

    def __init__(self, rows: int, longest_prompt: int, limit: int) -> None:
        self._rows = rows
        self._limit = limit
        self._capacity = min(longest_prompt + GROWTH, limit)
        self._stored: dict[nn.Module, Tensor] = {}  # as (2, slots, heads, positions, head size)
        self._spans: list[Span] = []
        self._sequences: Sequences | None = None
        self._positions = torch.empty(0)
        self._length = 0
        self._masks: dict[Any, Tensor] = {}

    def expect_spans(self, spans: list[Span]) -> None:
        self._spans = spans
        self._sequences = None
        self._masks.clear()

    def expect_one_each(self, positions: list[int]) -> None:
        self.expect_spans([])
        self._positions = torch.tensor(positions)
        self._length = max(positions) + 1
        if self._length > self._capacity:
            more = min(GROWTH, self._limit - self._capacity)
            self._capacity += more
            for module, stored in self._stored.items():
                self._stored[module] = nn.functional.pad(stored[:, : self._rows], (0, 0, 0, more))

    def drop(self, slot: int) -> None:
        """The last row takes its place."""
        self._rows -= 1
        if slot < self._rows:
            for stored in self._stored.values():
                stored[:, slot] = stored[:, self._rows]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, **options: Any) -> Any:
        """An attention function, as `attending_with` takes it."""
        if module not in self._stored:
            self._stored[module] = key.new_zeros(2, self._rows, key.shape[1], self._capacity, key.shape[3])
        attend = self._attend_by_span if self._spans else self._attend_by_row
        return attend(module, query, torch.cat([key, value]), options), None

    def _attend_by_span(self, module: Any, query: Tensor, new: Tensor, options: dict[str, Any]) -> Tensor:
        stored = self._stored[module]
        sizes = [span.stop - span.start for span in self._spans]
        for span, own in zip(self._spans, new.split(sizes, 2), strict=True):
            if span.follows_neighbour:
                stored[:, span.slot, :, : span.start] = stored[:, span.slot - 1, :, : span.start]
            stored[:, span.slot, :, span.start : span.stop] = own
        if stored.dtype == torch.float32 and suits_kernel(query, new, options):
            return self._attend_by_kernel(query, stored, options)
        outputs = []
        for span, queries in zip(self._spans, query.split(sizes, 2), strict=True):
            row = stored[:, span.slot, :, : span.stop]
            mask = self._mask(span, options.get("sliding_window"), query)
            outputs.append(own_attention(module)(module, queries, row[:1], row[1:], mask, **options)[0])
        return torch.cat(outputs, 1)

    def _attend_by_kernel(self, query: Tensor, stored: Tensor, options: dict[str, Any]) -> Tensor:
        """The slots are seen as one row, in which the places of a slot's other heads lie unused."""
        _, slots, heads, capacity, size = stored.shape
        step = heads * capacity
        if self._sequences is None:
            tokens = torch.cat([torch.arange(span.stop) + span.slot * step for span in self._spans])
            starts, stops = torch.tensor([(span.start, span.stop) for span in self._spans]).T
            self._sequences = Sequences.of(tokens, stops, stops - starts)
        shape = (2, heads, (slots - 1) * step + capacity, size)
        row = stored.as_strided(shape, (stored.stride(0), capacity * size, size, 1))
        return attend_by_kernel(query, row[:1], row[1:], self._sequences, options)

    def _attend_by_row(self, module: Any, query: Tensor, new: Tensor, options: dict[str, Any]) -> Tensor:
        stored = self._stored[module][:, : self._rows, :, : self._length]
        new = new.transpose(1, 2)[:, :, :, None]
        stored.scatter_(3, self._positions.to(new.device).view(-1, 1, 1, 1).expand_as(new), new)
        mask = self._mask(None, options.get("sliding_window"), query)
        output = own_attention(module)(module, query.transpose(0, 2), stored[0], stored[1], mask, **options)[0]
        return output.transpose(0, 1)

    def _mask(self, span: Span | None, window: int | None, query: Tensor) -> Tensor:
        """What is added to the scores: of a span's tokens or, without one, of each row's token."""
        name = (span and (span.start, span.stop), window, query.device)
        if name not in self._masks:
            if span is None:
                distances = self._positions.view(-1, 1, 1, 1) - torch.arange(self._length)
            else:
                distances = torch.arange(span.start, span.stop).view(1, 1, -1, 1) - torch.arange(span.stop)
            is_hidden = (distances < 0) | (distances >= (window or self._limit))
            self._masks[name] = torch.where(is_hidden, -torch.inf, 0.0).to(query)
        return self._masks[name]
