"""From the options of `train` and `estimate` to a job's rows and settings."""

from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Task
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.files.data import Data, prepare_training, take_task_options


def read_job(
    data: Source,
    eval_data: Source | None,
    task_file: str | Path | None,
    shots: int | None,
    options: dict[str, Any],
    earlier: Task | None = None,
) -> tuple[Data, dict[str, Any]]:
    """The rows to tune on, and those of the options that are for QuZOConfig. `earlier` is the model's own task."""
    settings = {name: value for name, value in options.items() if value is not None}
    if "batch_size" in settings:
        settings["per_device_train_batch_size"] = settings.pop("batch_size")
    if "reward" in settings and "max_completion_length" in settings:  # sampling and scoring have one limit
        settings.setdefault("max_new_tokens", settings.pop("max_completion_length"))
    task_options = take_task_options(settings)
    seed = settings.get("seed", 42)
    return prepare_training(data, eval_data, task_options, task_file, shots, seed, earlier), settings


def read_chat_template(path: str | Path | None) -> str | None:
    if path is not None and not Path(path).expanduser().is_file():
        raise QuZOError(f"There is no file {path}. Give --chat_template the path of a Jinja file.")
    return None if path is None else Path(path).expanduser().read_text(encoding="utf-8-sig")
