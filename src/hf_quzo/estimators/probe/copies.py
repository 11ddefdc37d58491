"""Runs copies of a few tokens through the upper blocks, each block straight after the real tokens.

A copy attends to what its original attends to, with itself in the original's place, and nothing attends to a copy.
Keys and values are so needed for one block at a time. The first copy of each token is left unperturbed.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_quzo.estimators.base import Unsupported
from hf_quzo.modeling.attention import (
    Attention,
    attending_with,
    attention_modules,
    own_attention,
    real_tokens,
    visible_keys,
)
from hf_quzo.quant.linear import QuantLinear, quantized_layers, skipping_padding

KEYS_AT_ONCE = 1024
COPIES_AT_ONCE = 512  # or three quarters of the batch's tokens, so that copies never set the peak of memory


class Copies:
    def __init__(self, rows: Tensor, positions: Tensor, count: int, first_block: int, blocks: nn.ModuleList) -> None:
        self.blocks = blocks
        self.rows, self.positions, self.width, self.first_block = rows, positions, count + 1, first_block
        self.recording = False  # whether an upper block is computing the real tokens
        self.running = False  # whether it is computing the copies
        self.part = slice(None)  # the tokens whose copies those are
        self.real = torch.empty(0, dtype=torch.bool)  # (batch, tokens): not padding
        self.hidden = torch.empty(0)  # (tokens, 1 + count, features), after the latest block
        self._seen: list[tuple[Tensor, Tensor, Tensor]] = []
        self._unused: Iterator[tuple[Tensor, Tensor, Tensor]] = iter(())
        self._batch_shape = torch.Size()

    def run_block(self, index: int, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if index < self.first_block:
            return forward(hidden, *args, **kwargs)
        self._batch_shape = hidden.shape[:2]
        if index == self.first_block:
            self.hidden = self._at_copies(hidden).contiguous()
            self.real = real_tokens([*args, kwargs.get("attention_mask")], hidden.shape[:2])
        block, done = self.blocks[index], []
        with attending_with(attention_modules(block), self._attention):
            self.recording = True
            output = forward(hidden, *args, **kwargs)
            self.recording = False
            if not isinstance(output, Tensor) or not self._seen:
                raise Unsupported("the model's blocks do not use transformers' common attention interface")
            at_once = math.ceil(max(COPIES_AT_ONCE, 0.75 * self._batch_shape.numel()) / self.width)
            for start in range(0, len(self.rows), at_once):
                with self._running(slice(start, start + at_once)), skipping_padding(block, None):
                    options = {name: self._at_copies(value) for name, value in kwargs.items()}
                    done.append(forward(self.hidden[self.part], *self._at_copies(args), **options))
        self.hidden, self._seen = torch.cat(done), []
        return output

    @contextlib.contextmanager
    def rounding_differences(self) -> Iterator[None]:
        """Rounding each copy's activations on its own would drown its perturbation: y_copy = y + W·Q(x_copy − x)."""

        def product(layer: QuantLinear, x: Tensor, rows: Tensor | None) -> Tensor:
            if not self.running or len(x) != len(self.rows[self.part]) * self.width:
                return layer.product(x, rows)
            copies = x.view(-1, self.width, x.shape[1])
            differences = copies - copies[:, :1]
            differences[:, 0] = copies[:, 0]
            y = layer.product(differences.flatten(0, 1)).view(len(copies), self.width, -1)
            y[:, 1:] += y[:, :1]
            return y.flatten(0, 1)

        with contextlib.ExitStack() as stack:
            for layer in quantized_layers(self.blocks[self.first_block :]).values():
                if layer.rounds_activations:
                    stack.enter_context(layer.overridden(partial(product, layer)))
            yield

    @contextlib.contextmanager
    def _running(self, part: slice) -> Iterator[None]:
        self.running, self.part, self._unused = True, part, iter(self._seen)
        try:
            yield
        except (RuntimeError, TypeError, IndexError, ValueError) as error:  # the same block has just run the batch
            if "memory" in str(error):
                raise
            raise Unsupported(f"a block cannot run copies of tokens ({type(error).__name__}: {error})") from error
        self.running, self.part, self._unused = False, slice(None), iter(())

    def _at_copies(self, value: Any) -> Any:
        """An argument of a block, such as the rotary angles, as it is for the copies."""
        if isinstance(value, tuple):
            return tuple(map(self._at_copies, value))
        batch, length = self._batch_shape
        if isinstance(value, Tensor) and value.ndim in (2, 3) and value.shape[:2] in ((1, length), (batch, length)):
            rows, positions = self.rows[self.part].to(value.device), self.positions[self.part].to(value.device)
            picked = value.expand(batch, *value.shape[1:])[rows, positions]
            return picked[:, None].expand(-1, self.width, *value.shape[2:])
        return None if isinstance(value, Cache) else value

    def _attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        if self.running:
            return self._attend(own_attention(module, any_mask=True), module, query, key, value, **options), None
        rows, positions = self.rows.to(key.device), self.positions.to(key.device)
        others = torch.arange(key.shape[2], device=key.device) != positions[:, None]
        self._seen.append((key, value, visible_keys(module, key, mask, rows, positions, options) & others))
        return own_attention(module)(module, query, key, value, mask, **options)

    def _attend(
        self, attend: Attention, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        keys, values, visible = next(self._unused)
        rows, visible = self.rows[self.part].to(key.device), visible[self.part]
        itself = torch.eye(self.width, dtype=torch.bool, device=key.device).expand(len(key), -1, -1)
        outputs, at_once = [], max(len(keys) // 2, KEYS_AT_ONCE // keys.shape[2], 1)
        for part in (slice(start, start + at_once) for start in range(0, len(rows), at_once)):
            allowed = torch.cat([visible[part, None].expand(-1, self.width, -1), itself[part]], 2)[:, None]
            mask = query.new_zeros(allowed.shape).masked_fill_(~allowed, torch.finfo(query.dtype).min)
            seen = torch.cat([keys[rows[part]], key[part]], 2), torch.cat([values[rows[part]], value[part]], 2)
            outputs.append(attend(module, query[part], *seen, mask, **options)[0])
        return torch.cat(outputs)
