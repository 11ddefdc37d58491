"""The task file, which is saved beside a model so that it is always prompted as it was trained."""

import json
from dataclasses import asdict
from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import TASK_FILE
from hf_quzo.storage import write_json
from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.multiple_choice import MultipleChoice
from hf_quzo.tasks.task import Task

KINDS: dict[str, type[Task]] = {task.kind: task for task in (Classification, MultipleChoice, Generation)}

_VERSION = 1


def save_task(task: Task, folder: str | Path) -> None:
    write_json(Path(folder) / TASK_FILE, {"version": _VERSION, "kind": task.kind, **asdict(task)})


def load_task(path: str | Path) -> Task:
    """Read a task file, or the one in a folder."""
    path = Path(path) / TASK_FILE if Path(path).is_dir() else Path(path)
    try:
        fields = dict(json.loads(path.read_text(encoding="utf-8-sig")))
        if (version := fields.pop("version")) != _VERSION:
            raise QuZOError(f"{path} has version {version}, but this hf_quzo reads version {_VERSION}. Upgrade it.")
        kind = KINDS[fields.pop("kind")]
        fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return kind(**fields)
    except QuZOError:
        raise
    except FileNotFoundError:
        raise QuZOError(f"There is no task file {path}. `quzo train` saves one with each model.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise QuZOError(f"{path} is not a task file, or is damaged ({error}). Restore it from a copy.") from None
