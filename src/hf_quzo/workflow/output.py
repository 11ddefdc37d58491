"""A run's output folder: whether to start, resume or refuse, and what is kept in it."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    CHECKPOINT_MANIFEST,
    GGUF_FILE,
    MODELFILE,
    TASK_FILE,
    WEIGHTS_FILE,
    WEIGHTS_INDEX,
    base_of,
    checkpoints_in,
    foreign_file_error,
    holds_our_gguf,
    holds_our_model,
    outdated_weights,
)
from hf_quzo.storage import refuse_inputs, write_json, writing_folder

RESULTS_FILE = "results.json"
PLOT_FILE = "report.png"

_RUN_FILE = "quzo_run.json"  # there only while a run is unfinished
_VERSION = 1
# What `train` leaves beside the weights, which would be taken for a later model's.
RUN_FILES = (
    *("config.json", "generation_config.json", TASK_FILE, RESULTS_FILE, PLOT_FILE, "README.md"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"),
    *(MODELFILE, "labels.gbnf", "request.json"),
)
WEIGHTS_FILES = (WEIGHTS_FILE, WEIGHTS_INDEX, GGUF_FILE, ADAPTER_CONFIG, "adapter_model.safetensors")


class RunFolder:
    """`inputs` are the run's other sources, such as its data. Hold `storage.locked(path)` while using it."""

    def __init__(self, path: str | Path, model: str, *, overwrite: bool, inputs: Sequence[object] = ()) -> None:
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        self.record: dict[str, Any] = {}  # what an interrupted run needs besides its checkpoint
        if self.path.exists() and not self.path.is_dir():
            raise QuZOError(f"{self.path} is a file. Give a folder as --output_dir.")
        base = base_of(model)[0] if Path(model).is_dir() else None
        for place in (self.path, *self._checkpoints()):
            refuse_inputs(place, model, base)
            refuse_inputs(place / GGUF_FILE, model, base)
        for name in {*RUN_FILES, *WEIGHTS_FILES} - {TASK_FILE}:  # a task file is written again as it was read
            refuse_inputs(self.path / name, model, *inputs)
        foreign = [path for path in self._checkpoints() if not (path / CHECKPOINT_MANIFEST).exists()]
        if not self._holds_ours():
            given = {Path(name).expanduser().resolve() for name in inputs if isinstance(name, str | Path)}
            others = () if self._holds_our_results() else RUN_FILES  # a run's weights may have been moved away
            foreign += [path for path in self._present((*WEIGHTS_FILES, *others)) if path.resolve() not in given]
        if not (self.path / _RUN_FILE).exists():
            if foreign:
                raise foreign_file_error(foreign[0])
            if not overwrite:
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

    @contextlib.contextmanager
    def replacing_the_run(self) -> Iterator[Path]:
        """Yields a draft for the model and all that goes with it. Until that is whole, the earlier run stays."""

        def outdated(draft: Path) -> list[Path]:
            earlier = self._present(self._written_earlier()) if self._holds_ours() else []
            return [*outdated_weights(self.path, draft), *earlier, self.path / _RUN_FILE]

        with writing_folder(self.path, outdated) as draft:
            yield draft

    def discard(self) -> None:
        """Remove the run that the folder holds, finished or not."""
        with self.replacing_the_run():
            self.remove_checkpoints()

    def remove_checkpoints(self) -> None:
        for path in self._checkpoints():
            shutil.rmtree(path)

    def _checkpoints(self) -> list[Path]:
        return checkpoints_in(self.path)

    def _written_earlier(self) -> list[str]:
        """The files that results.json lists. Before it had that list, runs saved fewer kinds."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            listed = json.loads((self.path / RESULTS_FILE).read_bytes())["files"]
            return [RESULTS_FILE, *(path.name for path in self.path.iterdir() if path.name in listed)]
        return [name for name in RUN_FILES if name not in ("tokenizer.model", "labels.gbnf", "request.json", MODELFILE)]

    def _holds_our_results(self) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return {"version", "estimator", "before", "after"} <= set(
                json.loads((self.path / RESULTS_FILE).read_bytes())
            )
        return False

    def _holds_ours(self) -> bool:
        return holds_our_model(self.path) or holds_our_gguf(self.path) or (self.path / BASE_RECORD).exists()

    def _present(self, names: Sequence[str]) -> list[Path]:
        return [self.path / name for name in names if (self.path / name).exists()]

    def _refuse_to_replace(self) -> None:
        remedy = "Give another --output_dir, or add --overwrite to replace it."
        if (self.path / RESULTS_FILE).exists():
            raise QuZOError(f"{self.path} already holds a finished run. {remedy}")
        names = [name for name in (*WEIGHTS_FILES, *RUN_FILES) if name != TASK_FILE]
        if found := self._present(names) + self._checkpoints():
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
