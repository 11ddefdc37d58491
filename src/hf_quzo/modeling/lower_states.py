"""Keeps what the frozen lower blocks make of each row, so that later epochs run only the tuned ones."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.blocks import find_blocks, hidden_of, with_hidden, wrapping
from hf_quzo.modeling.mlps import chunking_mlps
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, ENCODER_FAMILIES, computing_less
from hf_quzo.modeling.rows import right_padded_rows, row_groups
from hf_quzo.modeling.structure import body_of, has_prompt, without_peft

MOST_BYTES = 2**31
Tokens = tuple[int, ...]


class _Reached(Exception):
    """Ends a pass at the last frozen block."""


class LowerStates:
    """The states wait in a file without a name, which is gone when the process is.

    The last bits of a row's states depend on the rows beside it. So each row belongs to a group that is fixed in
    advance, and is computed in that group when it is first needed. A resumed run then gets the same bits.

    Args:
        model: Whose lowest blocks stay as they are.
        depth: The number of those blocks. With none, nothing is kept.
        folder: For the file. The usual temporary folder may be in memory.
    """

    def __init__(self, model: Any, depth: int = 0, folder: str | Path = ".") -> None:
        config = getattr(without_peft(model), "config", None)
        is_known = config is not None and config.model_type in (*CAUSAL_FAMILIES, *ENCODER_FAMILIES)
        self._model = model
        self._folder = folder
        self._blocks = list(find_blocks(model) or ())[:depth] if is_known and not has_prompt(model) else []
        self._groups: dict[Tokens, list[Tokens]] = {}
        self._offsets: dict[Tokens, int] = {}
        self._reserved_bytes = 0
        self._file: IO[bytes] | None = None
        self._empty_output: Any = None  # a block's, which shows its form, width, dtype and device
        self._recalled: Tensor | None = None

    def expect(self, inputs: Mapping[str, Any]) -> bool:
        """Notes a batch whose rows will come more than once. False if they cannot be kept."""
        rows = right_padded_rows(inputs) if self._blocks else None
        if rows is None:
            return False
        new_rows = [row for row in dict.fromkeys(map(tuple, rows)) if row not in self._groups]
        size = 4 * sum(map(len, new_rows)) * self._model.config.get_text_config().hidden_size
        if self._reserved_bytes + size > min(MOST_BYTES, shutil.disk_usage(self._folder).free // 2):
            return False
        self._reserved_bytes += size
        for indices in row_groups(new_rows, self._model):
            group = [new_rows[index] for index in indices]
            self._groups |= dict.fromkeys(group, group)
        return True

    def expect_all(self, batches: Iterable[Mapping[str, Any]]) -> None:
        """All or none, since a later batch is run whole if any of its rows is missing."""
        if not all(map(self.expect, batches)):
            self._groups.clear()
            self._reserved_bytes = 0

    @contextlib.contextmanager
    def recalling(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Within the context, a pass over any of these rows skips the frozen blocks.

        One under `no_grad` does not, since it may be a reference model's.
        """
        rows = list(map(tuple, right_padded_rows(inputs) or ())) if self._groups else []
        with contextlib.ExitStack() as stack:
            if rows and all(row in self._groups for row in rows):
                for row in rows:
                    if row not in self._offsets:
                        self._compute(self._groups[row])
                stack.enter_context(body_of(self._model).register_forward_pre_hook(self._recall, with_kwargs=True))
                for block in self._blocks:
                    stack.enter_context(wrapping(block, partial(self._skip, block is self._blocks[-1])))
            yield

    @torch.no_grad()
    def _compute(self, group: list[Tokens]) -> None:
        def stop(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            self._write(group, forward(*args, **kwargs))
            raise _Reached

        ids = pad_sequence([torch.tensor(row) for row in group], True, -1).to(self._model.device)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        with (
            contextlib.suppress(_Reached),
            wrapping(self._blocks[-1], stop),
            computing_less(self._model, inputs),
            chunking_mlps(self._model, inputs),
        ):
            body_of(self._model)(**inputs, use_cache=False)

    def _write(self, group: list[Tokens], output: Any) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        hidden = hidden_of(output)
        self._empty_output = with_hidden(output, hidden.new_empty(0, hidden.shape[2]))
        for row, states in zip(group, hidden, strict=True):
            offset = self._file.seek(0, 2)
            self._file.write(states[: len(row)].cpu().contiguous().view(torch.uint8).numpy().data)
            self._offsets[row] = offset

    def _recall(self, _body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._recalled = None
        inputs = dict(zip(("input_ids",), args, strict=False)) | kwargs
        tensors = {name for name, value in inputs.items() if isinstance(value, Tensor)}
        if not torch.is_grad_enabled() or len(args) > 1 or not tensors <= {"input_ids", "attention_mask"}:
            return
        rows = list(map(tuple, right_padded_rows(inputs) or ()))
        if not rows or not all(row in self._offsets for row in rows):
            return
        assert self._file is not None
        empty = hidden_of(self._empty_output)
        hidden = torch.zeros(*inputs["input_ids"].shape, empty.shape[1], dtype=empty.dtype)
        for row, states in zip(rows, hidden, strict=True):
            self._file.seek(self._offsets[row])
            self._file.readinto(states[: len(row)].view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        self._recalled = hidden.to(empty.device)

    def _skip(self, is_last: bool, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        recalled = self._recalled
        if recalled is None:
            return forward(hidden, *args, **kwargs)
        if is_last:
            self._recalled = None
        return with_hidden(self._empty_output, recalled)
