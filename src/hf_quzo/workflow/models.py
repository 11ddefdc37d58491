"""Opens a model with its tokenizer, and finds the files that `train` saved beside it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Task, load_task
from hf_quzo.tasks.storage import TASK_FILE
from hf_quzo.workflow.console import without_library_bars
from hf_quzo.workflow.output import RESULTS_FILE

DEFAULT_BATCH_SIZE = 16


def open_model(model: str, *, use_cpu: bool = False, **loading: Any) -> Any:
    import torch

    from hf_quzo.quant import load_model

    with _explaining(model), without_library_bars():
        loaded = load_model(model, **loading)
    return loaded.to("cuda") if torch.cuda.is_available() and not use_cpu else loaded


def open_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    with _explaining(model):
        has_own = model_file(model, "tokenizer_config.json") is not None
        tokenizer = AutoTokenizer.from_pretrained(model if has_own else _base_of(model))
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when the files are missing
        raise QuZOError(f"{model} has no tokenizer. Save the model's tokenizer in the same folder.")
    return tokenizer


def open_config(model: str) -> Any:
    from transformers import AutoConfig

    with _explaining(model):
        return AutoConfig.from_pretrained(_base_of(model))


def saved_task(model: str) -> Task | None:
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
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with _explaining(model):
        try:
            return Path(hf_hub_download(model, name))
        except EntryNotFoundError:
            return None


def _base_of(model: str) -> str:
    adapter = model_file(model, "adapter_config.json")
    return json.loads(adapter.read_bytes())["base_model_name_or_path"] if adapter else model


@contextmanager
def _explaining(model: str) -> Iterator[None]:
    path = Path(model)
    is_a_path = path.is_absolute() or model.startswith(".") or len(path.parts) > 2 or path.is_file()
    if is_a_path and not path.is_dir():
        raise QuZOError(f"There is no model folder {model}. Check the path.")
    try:
        yield
    except QuZOError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise QuZOError(f"Could not open {model!r}, which should be a model's folder or Hub id. {cause}") from error
