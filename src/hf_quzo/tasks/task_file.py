"""The task file, which is saved beside a model so that it is always prompted as it was trained."""

import json
from dataclasses import asdict
from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import TASK_FILE
from hf_quzo.storage import writing_file
from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.feedback import Feedback
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.multiple_choice import MultipleChoice
from hf_quzo.tasks.preference import Preference
from hf_quzo.tasks.regression import Regression
from hf_quzo.tasks.task import Task

KINDS: dict[str, type[Task]] = {
    task.kind: task
    for task in (Classification, MultipleChoice, Generation, Corpus, Preference, Feedback, MultiLabel, Regression)
}

_VERSION = 4


def task_as_json(task: Task) -> str:
    task = task.as_saved
    version = 4 if isinstance(task, Feedback) else 3  # the lowest that holds it
    return json.dumps({"version": version, "kind": task.kind, **asdict(task)}, indent=2, ensure_ascii=False)


def save_task(task: Task, folder: str | Path) -> None:
    with writing_file(Path(folder) / TASK_FILE) as draft:
        draft.write_text(task_as_json(task) + "\n", encoding="utf-8")


def load_task(path: str | Path) -> Task:
    """Read a task file, or the one in a folder."""
    path = Path(path).expanduser()
    path = path / TASK_FILE if path.is_dir() else path
    try:
        return task_from_json(path.read_bytes(), str(path))
    except FileNotFoundError:
        raise QuZOError(f"There is no task file {path}. `quzo train` saves one with each model.") from None


def task_from_json(text: str | bytes, name: str) -> Task:
    try:
        fields = dict(json.loads(text))
        version = fields.pop("version")
        if version not in range(1, _VERSION + 1):
            raise QuZOError(
                f"{name} has version {version}, but this hf_quzo reads up to version {_VERSION}. Upgrade it."
            )
        kind = KINDS[fields.pop("kind")]
        fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return kind(**fields)
    except QuZOError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise QuZOError(f"{name} is not a task file, or is damaged ({error}). Restore it from a copy.") from None
