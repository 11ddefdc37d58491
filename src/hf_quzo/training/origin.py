"""What a run began with. A checkpoint goes on only with that model and that data."""

import hashlib
import json
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers.trainer_utils import has_length

from hf_quzo.digests import model_files_digest
from hf_quzo.errors import QuZOError
from hf_quzo.modeling.structure import plain_name, without_peft
from hf_quzo.repositories import CHECKPOINT_MANIFEST

_ROWS_AT_ONCE = 1_000
_COMPUTED_ROWS = 64  # read from a data set that makes its rows on demand, which may be slow
_latest_runs: WeakKeyDictionary[Any, "Origin"] = WeakKeyDictionary()


@dataclass(frozen=True)
class Origin:
    """Digests. Either of the model's two is proof enough, since each can differ for an innocent reason."""

    files: str | None  # those that the model was loaded from; a saved copy has others
    weights: str  # in memory; a new head is random, and calibration rounds differently on another processor
    data: str | None  # None for a stream

    @classmethod
    def of(cls, model: Any, data: str | None) -> "Origin":
        base = without_peft(model)
        files = model_files_digest(str(getattr(base, "name_or_path", "")), revision=getattr(base, "hub_commit", None))
        return cls(files, _weights_digest(base), data)

    def has_model_of(self, other: "Origin") -> bool:
        return self.weights == other.weights or (self.files is not None and self.files == other.files)

    def remember_for(self, model: Any) -> None:
        """The run is about to change the model, which may later be handed back to resume it."""
        _latest_runs[without_peft(model)] = self


def check_same_origin(saved: Origin, own: Origin, model: Any, folder: Path, *, any_data: bool) -> None:
    remedy = "To start a new run from the checkpoint's weights, give it as the model and do not resume."
    if not any(saved.has_model_of(origin) for origin in (own, *_earlier_origins(model))):
        raise QuZOError(f"{folder} was trained from another model. Resume with the one that it began with. {remedy}")
    if saved.data and own.data and saved.data != own.data and not any_data:
        raise QuZOError(f"{folder} was trained on other data. Resume with the same rows in the same order. {remedy}")


def _earlier_origins(model: Any) -> Iterator[Origin]:
    """Of the run that the model is already part of, in this process or as one of its checkpoints."""
    base = without_peft(model)
    if base in _latest_runs:
        yield _latest_runs[base]
    name = getattr(base, "name_or_path", "")
    manifest = Path(name, CHECKPOINT_MANIFEST)
    if name and manifest.is_file() and (saved := json.loads(manifest.read_bytes()).get("origin")):
        yield Origin(**saved)


def _weights_digest(base: Any) -> str:
    adapter_parts = {name for module in base.modules() for name in getattr(module, "adapter_layer_names", ())}
    tensors = {
        plain_name(name): tensor
        for name, tensor in base.state_dict().items()
        if adapter_parts.isdisjoint(name.split("."))
    }
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def dataset_digest(dataset: Any) -> str | None:
    """Of every row of a list or a `datasets.Dataset`, and of some rows of any other data set that has a length."""
    if not (has_length(dataset) and hasattr(dataset, "__getitem__")):
        return None
    digest = hashlib.sha256(str(len(dataset)).encode())
    datasets = sys.modules.get("datasets")  # slow to import, and loaded if this is one
    if datasets and isinstance(dataset, datasets.Dataset):
        parts = _table_bytes(dataset)
    else:
        rows = dataset if isinstance(dataset, list | tuple) else _computed_rows(dataset)
        parts = (json.dumps(row, default=_as_json, skipkeys=True).encode() for row in rows)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _table_bytes(dataset: Any) -> Iterator[bytes]:
    for table in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
        for name in sorted(table.column_names):
            yield from _column_bytes(table[name].combine_chunks())


def _column_bytes(column: Any) -> Iterator[bytes]:
    """Token ids are hashed as arrays, since they can be too many to turn into Python's numbers."""
    from pyarrow import types

    if types.is_list(column.type) or types.is_large_list(column.type):
        yield from _column_bytes(column.value_lengths())
        yield from _column_bytes(column.flatten())
    elif types.is_integer(column.type):
        yield column.to_numpy(zero_copy_only=False).astype(np.float64).tobytes()
    else:
        yield json.dumps(column.to_pylist(), default=_as_json).encode()


def _computed_rows(dataset: Any) -> list[Any]:
    """A data set that draws random numbers gets the same ones each time, and the run's own are left as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            return [dataset[index] for index in range(0, len(dataset), max(1, len(dataset) // _COMPUTED_ROWS))]
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__dataclass_fields__"):
        return [getattr(value, name) for name in value.__dataclass_fields__]
    return type(value).__name__  # its repr may hold an address
