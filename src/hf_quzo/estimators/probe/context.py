"""The two ways in which a copy is given its original's context, one block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache

from hf_quzo.modeling.attention import attending_with, own_attention, visible_keys
from hf_quzo.modeling.blocks import by_token

KEYS_AT_ONCE = 1024
Listener = Callable[..., None]  # is given an attention function's arguments, for the real tokens


class Context(Protocol):
    """For some tokens of a batch. Any `part` of those, given by their places, can be run with `width` copies each."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Around the block's pass over the batch."""

    def replaying(self, part: Tensor, width: int) -> contextlib.AbstractContextManager[None]:
        """Around its pass over the copies."""

    def argument(self, value: Any, part: Tensor, width: int) -> Any:
        """An argument of the block, as it must be for that pass."""


class SharedKeys:
    """A copy attends to what its original attends to, with itself in the original's place."""

    def __init__(self, modules: list[Any], tokens: Tensor, shape: torch.Size, overhear: Listener) -> None:
        self.modules, self.shape, self.overhear = modules, shape, overhear
        self.rows, self.positions = tokens // shape[1], tokens % shape[1]
        self._seen: dict[nn.Module, tuple[Tensor, Tensor, Tensor]] = {}

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return attending_with(self.modules, self._record)

    def replaying(self, part: Tensor, width: int) -> contextlib.AbstractContextManager[None]:
        return attending_with(self.modules, partial(self._attend, part))

    def argument(self, value: Any, part: Tensor, width: int) -> Any:
        """What goes by token is the original's."""

        def originals(values: Tensor) -> Tensor:
            picked = values[self.rows[part].to(values.device), self.positions[part].to(values.device)]
            return picked[:, None].expand(-1, width, *values.shape[2:])

        return None if isinstance(value, Cache) else by_token(originals, self.shape, value)

    def _record(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
        rows, positions = self.rows.to(key.device), self.positions.to(key.device)
        others = torch.arange(key.shape[2], device=key.device) != positions[:, None]
        self._seen[module] = (key, value, visible_keys(module, key, mask, rows, positions, options) & others)
        self.overhear(module, query, key, value, mask, options)
        return own_attention(module)(module, query, key, value, mask, **options)

    def _attend(
        self, part: Tensor, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any
    ) -> Any:
        (keys, values, visible), attend = self._seen[module], own_attention(module, any_mask=True)
        rows, visible = self.rows[part].to(key.device), visible[part.to(visible.device)]
        width = query.shape[2]
        itself = torch.eye(width, dtype=torch.bool, device=key.device).expand(len(key), -1, -1)
        outputs, at_once = [], max(len(keys) // 2, KEYS_AT_ONCE // keys.shape[2], 1)
        for some in (slice(start, start + at_once) for start in range(0, len(rows), at_once)):
            allowed = torch.cat([visible[some, None].expand(-1, width, -1), itself[some]], 2)[:, None]
            mask = query.new_zeros(allowed.shape).masked_fill_(~allowed, torch.finfo(query.dtype).min)
            seen = torch.cat([keys[rows[some]], key[some]], 2), torch.cat([values[rows[some]], value[some]], 2)
            outputs.append(attend(module, query[some], *seen, mask, **options)[0])
        return torch.cat(outputs), None


class FixedMixing:
    """A copy gets from the other tokens just what its original got, so only the paths within a token are measured.

    It suits any way of mixing tokens. The mixer runs on the batch once more, which keeps its arguments valid, and the
    layer that writes its result to the residual stream is handed the copied tokens' rows of that.
    """

    def __init__(self, mixers: list[nn.Module], writers: list[nn.Module], tokens: Tensor) -> None:
        self.mixers, self.writers, self.tokens = mixers, writers, tokens
        self._inputs: dict[nn.Module, Tensor] = {}
        self._mixed = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def keep(mixer: nn.Module, args: Any, kwargs: Any) -> None:
            self._inputs[mixer] = args[0] if args else kwargs["hidden_states"]

        with contextlib.ExitStack() as stack:
            for mixer in self.mixers:
                stack.enter_context(mixer.register_forward_pre_hook(keep, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def replaying(self, part: Tensor, width: int) -> Iterator[None]:
        def give_the_batch(mixer: nn.Module, args: Any, kwargs: Any) -> Any:
            self._mixed, batch = True, self._inputs[mixer]
            return ((batch, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": batch})

        def give_the_copies(_writer: nn.Module, args: Any) -> Any:
            mixed, self._mixed = self._mixed, False
            if mixed:
                originals = args[0].flatten(0, -2)[self.tokens[part].to(args[0].device)]
                return originals[:, None].expand(-1, width, -1)
            return None

        with contextlib.ExitStack() as stack:
            for mixer in self.mixers:
                stack.enter_context(mixer.register_forward_pre_hook(give_the_batch, with_kwargs=True))
            for writer in self.writers:
                stack.enter_context(writer.register_forward_pre_hook(give_the_copies))
            yield

    def argument(self, value: Any, part: Tensor, width: int) -> Any:
        return None if isinstance(value, Cache) else value
