"""Opens a model with its tokenizer, and finds the files that `train` saved beside it."""

import json
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import TASK_KEY, GGUFFile
from hf_quzo.repositories import TASK_FILE, explaining, find_gguf, find_optional_file, names_a_gguf
from hf_quzo.tasks import Task, load_task
from hf_quzo.tasks.task_file import task_from_json
from hf_quzo.workflow.console import without_library_noise
from hf_quzo.workflow.files.libraries import import_ahead
from hf_quzo.workflow.files.output import RESULTS_FILE

DEFAULT_BATCH_SIZE = 16


def model_name(model: str | Path) -> str:
    """As given, but with the home folder spelled out, which the libraries would take for a Hub id."""
    return str(Path(model).expanduser() if str(model).startswith("~") else model)


def open_model(model: str, *, use_cpu: bool = False, **loading: Any) -> Any:
    import_ahead("hf_quzo.modeling.loading")
    import torch

    from hf_quzo.modeling import load_model

    if torch.cuda.is_available() and not use_cpu:
        loading.setdefault("device_map", "cuda")
    with explaining(model), without_library_noise():
        return load_model(model, **loading)


def open_tokenizer(model: str, **hub: Any) -> Any:
    from hf_quzo.modeling import load_tokenizer

    return load_tokenizer(model, **hub)


def open_config(model: str) -> Any:
    from hf_quzo.modeling.loading import load_config

    return load_config(model)


def saved_task(model: str) -> Task | None:
    if (path := find_gguf(model)) is not None and (text := GGUFFile(path).metadata.get(TASK_KEY)):
        return task_from_json(text, f"The task in {path}")
    path = model_file(model, TASK_FILE)
    return load_task(path) if path else None


def choose_batch_size(model: str, asked: int | None) -> int:
    """The training batch size unless told otherwise, because it is known to fit in memory."""
    if asked is not None and asked < 1:
        raise QuZOError(f"batch_size must be 1 or more, not {asked}.")
    if asked is not None or (path := model_file(model, RESULTS_FILE)) is None:
        return asked or DEFAULT_BATCH_SIZE
    try:
        return max(1, int(json.loads(path.read_bytes())["batch_size"]))
    except (ValueError, KeyError, TypeError):  # some other program's results.json
        return DEFAULT_BATCH_SIZE


def model_file(model: str, name: str) -> Path | None:
    """A file of a model's folder or Hub repository, if it has one of that name."""
    return None if names_a_gguf(model) else find_optional_file(model, name)
