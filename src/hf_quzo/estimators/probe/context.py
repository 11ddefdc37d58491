"""The two ways in which a copy is given its original's context, one block at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hf_quzo.modeling.attention import Watching, attending_with, own_attention, visible_keys
from hf_quzo.modeling.blocks import by_token

KEYS_AT_ONCE = 1024


class Context(Protocol):
    """For some tokens of a batch. They can be run again with `width` copies each."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Around the block's pass over the batch."""

    def replaying(self, width: int) -> contextlib.AbstractContextManager[None]:
        """Around its pass over the copies."""

    def argument(self, value: Any, width: int) -> Any:
        """An argument of the block, as it must be for that pass."""


class SharedKeys:
    """A copy attends to what its original attends to, with itself in the original's place."""

    def __init__(self, modules: list[Any], tokens: Tensor, shape: torch.Size) -> None:
        self.modules = modules
        self.shape = shape
        self.rows = tokens // shape[1]
        self.positions = tokens % shape[1]
        self._seen: dict[nn.Module, tuple[Tensor, Tensor, Tensor]] = {}

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return attending_with(self.modules, Watching(self._record))

    def replaying(self, width: int) -> contextlib.AbstractContextManager[None]:
        return attending_with(self.modules, self._attend)

    def argument(self, value: Any, width: int) -> Any:
        """What goes by token is the original's."""

        def originals(values: Tensor) -> Tensor:
            picked = values[self.rows.to(values.device), self.positions.to(values.device)]
            return picked[:, None].expand(-1, width, *values.shape[2:])

        return by_token(originals, self.shape, value)

    def _record(self, module: Any, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> None:
        rows = self.rows.to(key.device)
        positions = self.positions.to(key.device)
        others = torch.arange(key.shape[2], device=key.device) != positions[:, None]
        visible = visible_keys(module, key, mask, rows, positions, options) & others
        self._seen[module] = (key.detach(), value.detach(), visible)

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> Any:
        keys, values, visible = self._seen[module]
        attend = own_attention(module, any_mask=True)
        rows = self.rows.to(key.device)
        width = query.shape[2]
        itself = torch.eye(width, dtype=torch.bool, device=key.device).expand(len(key), -1, -1)
        at_once = max(len(keys) // 2, KEYS_AT_ONCE // keys.shape[2], 1)
        outputs = []
        for some in (slice(start, start + at_once) for start in range(0, len(rows), at_once)):
            allowed = torch.cat([visible[some, None].expand(-1, width, -1), itself[some]], 2)[:, None]
            mask = query.new_zeros(allowed.shape).masked_fill_(~allowed, torch.finfo(query.dtype).min)
            all_keys = torch.cat([keys[rows[some]], key[some]], 2)
            all_values = torch.cat([values[rows[some]], value[some]], 2)
            outputs.append(attend(module, query[some], all_keys, all_values, mask, **options)[0])
        return torch.cat(outputs), None


class FixedMixing:
    """A copy gets from the other tokens just what its original got, so only the paths within a token are measured.

    It suits any way of mixing tokens. The mixer runs on the batch once more, which keeps its arguments valid, and the
    layer that writes its result to the residual stream is handed the copied tokens' rows of that.
    """

    def __init__(self, mixers: list[nn.Module], writers: list[nn.Module], tokens: Tensor) -> None:
        self.mixers = mixers
        self.writers = writers
        self.tokens = tokens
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
    def replaying(self, width: int) -> Iterator[None]:
        def give_the_batch(mixer: nn.Module, args: Any, kwargs: Any) -> Any:
            self._mixed = True
            batch = self._inputs[mixer]
            return ((batch, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": batch})

        def give_the_copies(_writer: nn.Module, args: Any) -> Any:
            if not self._mixed:
                return None
            self._mixed = False
            originals = args[0].flatten(0, -2)[self.tokens.to(args[0].device)]
            return originals[:, None].expand(-1, width, -1)

        with contextlib.ExitStack() as stack:
            for mixer in self.mixers:
                stack.enter_context(mixer.register_forward_pre_hook(give_the_batch, with_kwargs=True))
            for writer in self.writers:
                stack.enter_context(writer.register_forward_pre_hook(give_the_copies))
            yield

    def argument(self, value: Any, width: int) -> Any:
        return value
