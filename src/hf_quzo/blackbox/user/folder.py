"""A search's output folder: whether to start, resume or refuse, and what is left in it."""

import json
import shutil
from pathlib import Path
from typing import Any

from hf_quzo.blackbox.protocol import Vector
from hf_quzo.blackbox.user.calibration import Calibration
from hf_quzo.blackbox.user.vectors import VECTOR_FILE, save_vector
from hf_quzo.errors import QuZOError
from hf_quzo.repositories import TASK_FILE
from hf_quzo.storage import refuse_inputs, write_json, writing_folder
from hf_quzo.tasks import Task, save_task
from hf_quzo.workflow.files.output import RESULTS_FILE

# These three are there only while a search is unfinished.
RUN_FILE = "cbp_run.json"
JOURNAL_FILE = "journal.jsonl"
LOCAL_FOLDER = "_local_model"
RUN_VERSION = 1


class VectorFolder:
    """Hold `storage.locked(path)` while using it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.journal = self.path / JOURNAL_FILE
        self.local_model = self.path / LOCAL_FOLDER

    def refuse_users_files(self, *inputs: object) -> None:
        """No option lets a search replace a file that it did not write."""
        has_run = "identity" in self._read(RUN_FILE)
        has_vector = "fingerprint" in self._read(VECTOR_FILE)
        has_results = "evaluations" in self._read(RESULTS_FILE)
        is_ours = {
            RUN_FILE: has_run,
            JOURNAL_FILE: has_run,
            LOCAL_FOLDER: has_run,
            VECTOR_FILE: has_vector,
            RESULTS_FILE: has_results,
            TASK_FILE: has_vector or has_results,
        }
        for name, ours in is_ours.items():
            path = self.path / name
            refuse_inputs(path, *inputs)
            if path.exists() and not ours:
                raise QuZOError(f"{path} was not written by `quzo cbp tune`. Move it, or give another --output_dir.")

    def claim(self, identity: str, overwrite: bool) -> bool:
        """Return whether it holds an unfinished run of this identity, which then resumes."""
        earlier = self._read(RUN_FILE).get("identity")
        if earlier == identity:
            return True
        remedy = "Give another --output_dir, or add --overwrite."
        has_work = self.journal.exists() or any(self.local_model.rglob("*.safetensors"))
        if has_work and not overwrite:
            raise QuZOError(f"{self.path} holds an unfinished run with other data, settings or server. {remedy}")
        if (self.path / VECTOR_FILE).exists() and not overwrite:
            raise QuZOError(f"{self.path} holds a finished run. {remedy}")
        shutil.rmtree(self.local_model, ignore_errors=True)
        write_json(self.path / RUN_FILE, {"version": RUN_VERSION, "identity": identity})
        return False

    def finish(
        self, task: Task, vector: Vector, calibration: Calibration | None, fingerprint: str, results: dict[str, Any]
    ) -> None:
        """The local model goes, because it has learnt the private rows and the folder is there to be shared."""
        self.refuse_users_files()
        unfinished = [self.path / RUN_FILE, self.journal, self.local_model]
        with writing_folder(self.path, lambda _: unfinished) as draft:
            save_task(task, draft)
            save_vector(draft, vector, fingerprint, calibration)
            write_json(draft / RESULTS_FILE, results)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
