"""A run's output folder: whether to start, resume or refuse, and what is kept in it."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.files import write_json

RESULTS_FILE = "results.json"
PLOT_FILE = "report.png"

_RUN_FILE = "quzo_run.json"  # there only while a run is unfinished
_VERSION = 1
# What an earlier model leaves that would be loaded with, or instead of, a new one.
_MODEL_FILES = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model)|chat_template\.jinja|special_tokens_map\.json|added_tokens\.json"
)


class RunFolder:
    def __init__(self, path: str | Path, model: str, *, overwrite: bool) -> None:
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        self.record: dict[str, Any] = {}  # what an interrupted run needs besides its checkpoint
        if self.path.exists() and not self.path.is_dir():
            raise QuZOError(f"{self.path} is a file. Give a folder as --output_dir.")
        source = Path(model).resolve()
        if source == self.path.resolve() or source in [checkpoint.resolve() for checkpoint in self._checkpoints()]:
            raise QuZOError(f"{self.path} holds the model to be tuned. Give another --output_dir.")
        if not overwrite and not (self.path / _RUN_FILE).exists():
            self._refuse_to_replace()

    def match(self, identity: dict[str, Any]) -> None:
        """Take up the unfinished run in the folder if it has this identity: the same model, data and settings."""
        identity = json.loads(json.dumps(identity, default=repr))
        earlier = self._read_record()
        self.record = {"version": _VERSION, "identity": identity}
        if earlier.get("identity") == identity:
            self.record = earlier
        elif earlier and not self.overwrite:
            if self._checkpoints():
                names = identity.keys() | earlier["identity"].keys()
                changed = sorted(name for name in names if identity.get(name) != earlier["identity"].get(name))
                raise QuZOError(
                    f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. "
                    "Repeat its command to resume it, add --overwrite to discard it, or give another --output_dir."
                )
            self._refuse_to_replace()

    def begin(self, steps: int) -> None:
        if "steps" not in self.record:
            self.remove_checkpoints()
        self.remember(steps=steps)

    def remember(self, **facts: Any) -> None:
        self.record.update(facts)
        write_json(self.path / _RUN_FILE, self.record)

    def last_checkpoint(self) -> Path | None:
        whole = [path for path in self._checkpoints() if (path / "trainer_state.json").exists()]
        return whole[-1] if whole else None

    def remove_earlier_model(self) -> None:
        """Only once the new model is ready to be saved, so that a failed run costs the old one nothing."""
        for path in self._earlier_files():
            path.unlink()

    def finish(self, results: dict[str, Any]) -> None:
        write_json(self.path / RESULTS_FILE, results)
        (self.path / _RUN_FILE).unlink()

    def remove_checkpoints(self) -> None:
        for path in self._checkpoints():
            shutil.rmtree(path)

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.path.glob("checkpoint-*") if path.name[11:].isdigit() and path.is_dir()]
        return sorted(found, key=lambda path: int(path.name[11:]))

    def _earlier_files(self) -> list[Path]:
        return [path for path in self.path.glob("*") if _MODEL_FILES.fullmatch(path.name) or path.name == RESULTS_FILE]

    def _refuse_to_replace(self) -> None:
        remedy = "Give another --output_dir, or add --overwrite to replace it."
        if (self.path / RESULTS_FILE).exists():
            raise QuZOError(f"{self.path} already holds a finished run. {remedy}")
        others = [self.path / name for name in ("README.md", PLOT_FILE) if (self.path / name).exists()]
        if found := self._earlier_files() + self._checkpoints() + others:
            raise QuZOError(f"{self.path} already holds {found[0].name}. {remedy}")

    def _read_record(self) -> dict[str, Any]:
        path = self.path / _RUN_FILE
        try:
            record = json.loads(path.read_bytes())
            if record["version"] == _VERSION and isinstance(record["identity"], dict):
                return record
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            pass
        if self.overwrite:
            return {}
        raise QuZOError(f"{path} is damaged or from a newer hf_quzo. Upgrade, or add --overwrite to start again.")
