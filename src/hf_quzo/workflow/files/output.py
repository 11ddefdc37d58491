"""A run's output folder: whether to start, resume or refuse, and what is kept in it."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_quzo.card_file import README, SPARE_CARD, is_our_card
from hf_quzo.errors import QuZOError
from hf_quzo.repositories import (
    ADAPTER_CONFIG,
    ADAPTER_GGUF,
    BASE_RECORD,
    CHECKPOINT_MANIFEST,
    GGUF_FILE,
    MODELFILE,
    PROJECTOR_FILE,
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
from hf_quzo.storage import files_in, refuse_inputs, write_json, writing_folder
from hf_quzo.tasks.files.sources import documents_in, paths_in

RESULTS_FILE = "results.json"
PLOT_FILE = "report.png"
REPLIES_FILE = "replies.json"
SET_ASIDE_FOLDER = "not-kept"  # for a tuned model that scored clearly worse than the untuned one

_RUN_FILE = "quzo_run.json"  # there only while a run is unfinished, or not yet pushed
_VERSION = 2
_LIMITS = ("max_length", "max_new_tokens")
_SAVED_BY_TRAINER = (
    *("config.json", "generation_config.json", "training_args.bin", README),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
# What `train` leaves beside the weights, which would be taken for a later model's.
RUN_FILES = (
    *(*_SAVED_BY_TRAINER, "tokenizer.model", TASK_FILE, RESULTS_FILE, PLOT_FILE, REPLIES_FILE),
    *(MODELFILE, PROJECTOR_FILE, ADAPTER_GGUF, "labels.gbnf", "request.json"),
)
WEIGHTS_FILES = (WEIGHTS_FILE, WEIGHTS_INDEX, GGUF_FILE, ADAPTER_CONFIG, "adapter_model.safetensors")


class RunFolder:
    """Hold `storage.locked(path)` while using it.

    Args:
        path: The output folder.
        model: The name of the model that is to be tuned.
        overwrite: Replace a run that the folder holds.
        inputs: The run's other sources, such as its data.
    """

    def __init__(self, path: str | Path, model: str, *, overwrite: bool, inputs: Sequence[object] = ()) -> None:
        self.path = Path(path).expanduser()
        self.overwrite = overwrite
        self.record: dict[str, Any] = {}  # what an interrupted run needs besides its checkpoint
        self._inputs = {path.resolve() for source in inputs for path in paths_in(source)}
        if self.path.exists() and not self.path.is_dir():
            raise QuZOError(f"{self.path} is a file. Give a folder as --output_dir.")
        self._refuse_to_write_over(model)
        is_under_way = (self.path / _RUN_FILE).exists()
        # A README that came in mid-run is left alone, and the card goes beside it.
        foreign = [path for path in self._in_the_way() if not (is_under_way and path.name == README)]
        if foreign:
            raise foreign_file_error(foreign[0])
        if not is_under_way and not overwrite:
            self._refuse_to_replace()

    def match(self, identity: dict[str, Any]) -> None:
        """Take up the unfinished run in the folder if it has this identity: the same model, data and settings."""
        identity = json.loads(json.dumps(identity, default=repr))
        earlier = self._read_record(identity)
        self.record = {"version": _VERSION, "identity": identity}
        if earlier.get("identity") == identity:
            self.record = earlier
        elif earlier and not self.overwrite:
            if self._checkpoints() and not earlier.get("finished"):
                names = identity.keys() | earlier["identity"].keys()
                changed = sorted(name for name in names if identity.get(name) != earlier["identity"].get(name))
                raise QuZOError(
                    f"{self.path} holds an unfinished run that differs in {', '.join(changed)}. "
                    "Repeat its command to resume it, add --overwrite to discard it, or give another --output_dir."
                )
            self._refuse_to_replace()

    def begin(self, steps: int, resumed_from: str | None = None) -> None:
        if "steps" not in self.record:
            self.remove_checkpoints(but=resumed_from)
        self.remember(steps=steps)

    def remember(self, **facts: Any) -> None:
        self.record.update(facts)
        write_json(self.path / _RUN_FILE, self.record)

    @contextlib.contextmanager
    def replacing_the_run(self, *, awaits_push: bool = False) -> Iterator[Path]:
        """Yields a draft for the model and all that goes with it. Until that is whole, the earlier run stays."""
        with writing_folder(self.path, self._outdated) as draft:
            yield draft
            if awaits_push:
                record = {"version": _VERSION, "identity": self.record["identity"], "finished": True}
                write_json(draft / _RUN_FILE, record)
        with contextlib.suppress(OSError):  # unless it is empty now
            (self.path / SET_ASIDE_FOLDER).rmdir()

    def finished_results(self) -> dict[str, Any] | None:
        """Those of the matched run, if all that is left of it is the push."""
        return self._our_results() if self.record.get("finished") else None

    def note_pushed(self) -> None:
        (self.path / _RUN_FILE).unlink(missing_ok=True)

    def remove_checkpoints(self, but: str | None = None) -> None:
        for path in self._checkpoints():
            if but is None or path.resolve() != Path(but).resolve():
                shutil.rmtree(path)

    def _checkpoints(self) -> list[Path]:
        return checkpoints_in(self.path)

    def _refuse_to_write_over(self, model: str) -> None:
        if self.path.resolve() in self._inputs and documents_in(self.path):
            raise QuZOError(f"{self.path} holds the documents to learn. Give a new folder as --output_dir.")
        base = base_of(model)[0] if Path(model).is_dir() else None
        for place in (self.path, self.path / SET_ASIDE_FOLDER, *self._checkpoints()):
            refuse_inputs(place, model, base)
            refuse_inputs(place / GGUF_FILE, model, base)
        for name in {*RUN_FILES, *WEIGHTS_FILES} - {TASK_FILE}:  # a task file is written again as it was read
            refuse_inputs(self.path / name, model, *self._inputs)

    def _in_the_way(self) -> list[Path]:
        """What a run might replace, and we did not write."""
        foreign = [path for path in self._checkpoints() if not (path / CHECKPOINT_MANIFEST).exists()]
        if self._holds_our_model():
            return foreign
        names = WEIGHTS_FILES if self._our_results() else (*WEIGHTS_FILES, *RUN_FILES)  # weights may have been moved
        return foreign + [path for path in self._present(names) if path.resolve() not in self._inputs]

    def _outdated(self, draft: Path) -> list[Path]:
        """The earlier run's files. Raises if the draft would replace any other, which may have come in mid-run."""
        ours = [*outdated_weights(self.path, draft), *self._present(self._written_earlier()), self.path / _RUN_FILE]
        for path in self._present(files_in(draft)):
            if path not in ours and path.resolve() not in self._inputs and not is_our_card(path):
                raise foreign_file_error(path)
        return ours

    def _written_earlier(self) -> list[str]:
        results = self._our_results() or {}
        if "files" in results:
            listed = {RESULTS_FILE, *results["files"], *results.get("local_files", ())}
            names = [name for name in listed if (self.path / name).resolve().is_relative_to(self.path.resolve())]
        elif results:  # from before runs listed their files
            names = [*_SAVED_BY_TRAINER, TASK_FILE, RESULTS_FILE, PLOT_FILE]
        elif self._holds_our_model():
            names = [*_SAVED_BY_TRAINER, "tokenizer.model", TASK_FILE]
        else:
            names = []
        return [name for name in names if name not in (README, SPARE_CARD) or is_our_card(self.path / name)]

    def _our_results(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            results = dict(json.loads((self.path / RESULTS_FILE).read_bytes()))
            if {"version", "estimator", "before", "after"} <= results.keys():
                return results
        return None

    def _holds_our_model(self) -> bool:
        return holds_our_model(self.path) or holds_our_gguf(self.path) or (self.path / BASE_RECORD).exists()

    def _present(self, names: Iterable[str]) -> list[Path]:
        return [self.path / name for name in names if (self.path / name).is_file()]

    def _refuse_to_replace(self) -> None:
        remedy = "Give another --output_dir, or add --overwrite to replace it."
        if (self.path / RESULTS_FILE).exists():
            raise QuZOError(f"{self.path} already holds a finished run. {remedy}")
        names = [name for name in (*WEIGHTS_FILES, *RUN_FILES) if name not in (TASK_FILE, README)]
        if found := self._present(names) + self._checkpoints():
            raise QuZOError(f"{self.path} already holds {found[0].name}. {remedy}")

    def _read_record(self, identity: dict[str, Any]) -> dict[str, Any]:
        path = self.path / _RUN_FILE
        if not path.exists():
            return {}
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(path.read_bytes())
            if record["version"] == 1:
                return _upgraded(record, identity)
            if record["version"] == _VERSION and isinstance(record["identity"], dict):
                return record
        if self.overwrite:
            return {}
        raise QuZOError(f"{path} is damaged or from a newer hf_quzo. Upgrade, or add --overwrite to start again.")


def _upgraded(record: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew less of a run, and is matched on what it knew. Its scores are taken again."""
    # It also chose the limits on length in another way.
    earlier = {name: value for name, value in dict(record["identity"]).items() if name not in _LIMITS}
    known = {name: earlier.get(name, value) for name, value in identity.items()}
    progress: dict[str, Any] = {name: record[name] for name in ("steps", "seconds") if name in record}
    return {"version": _VERSION, "identity": known, **progress}
