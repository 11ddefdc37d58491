"""Pushes: exactly the files that hf_quzo wrote, in one commit that also removes those of ours that have gone stale."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from hf_quzo.card_file import README
from hf_quzo.errors import check_format_version
from hf_quzo.repositories import ADAPTER_CONFIG, BASE_RECORD, PENDING_FILE, TASK_FILE
from hf_quzo.sharing import shareable_json

FILE_LIST = "quzo_files.json"  # on the Hub only
FORMAT_VERSION = 1
TRAINING_ARGS = "training_args.bin"
_NAME_A_PATH = (ADAPTER_CONFIG, "trainer_state.json")  # which they need on this machine
_ONLY_WE_WRITE = (PENDING_FILE, BASE_RECORD, TASK_FILE, "quzo_run.json")
_background = ThreadPoolExecutor(1)  # one at a time, so that commits keep their order


def model_files(saved: Iterable[str]) -> list[str]:
    """Trainer's pickled arguments are no part of the model."""
    return [name for name in saved if name != TRAINING_ARGS]


class Upload:
    """Files as they are now. Training may go on to replace or delete them while they are on their way.

    Args:
        folder: Where the files are.
        names: Those to upload, relative to `folder`.
        scratch: A folder on the same disk, in which they are held until `discard`.
        card: The text of README.md.
        prefix: Their folder in the repository, with its slash.
    """

    def __init__(
        self, folder: Path, names: Iterable[str], scratch: Path, card: str | None = None, prefix: str = ""
    ) -> None:
        self.prefix = prefix
        self._held = tempfile.TemporaryDirectory(prefix="_pushing-", dir=scratch)
        self.files: dict[str, Path | bytes] = {name: self._hold(folder, name) for name in names}
        if card is not None:
            self.files[README] = card.encode()
        listing = {"format_version": FORMAT_VERSION, "files": sorted(self.files)}
        self.files[FILE_LIST] = json.dumps(listing, indent=2).encode()

    @property
    def scratch(self) -> Path:
        return Path(self._held.name)

    def discard(self) -> None:
        self._held.cleanup()

    def _hold(self, folder: Path, name: str) -> Path | bytes:
        if name in _NAME_A_PATH:
            return shareable_json(folder / name)
        held = self.scratch / name
        held.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(folder / name, held)  # our files are replaced by renaming, so a link keeps the content
        except OSError:
            shutil.copyfile(folder / name, held)
        return held


@dataclass(frozen=True)
class Repository:
    id: str
    token: str | None = field(repr=False)
    revision: str | None

    @property
    def api(self) -> HfApi:
        return HfApi(token=self.token)

    def push(self, upload: Upload, message: str) -> CommitInfo:
        try:
            operations: list[Any] = [CommitOperationDelete(upload.prefix + name) for name in self._stale(upload)]
            operations += [CommitOperationAdd(upload.prefix + name, content) for name, content in upload.files.items()]
            return self.api.create_commit(self.id, operations, commit_message=message, revision=self.revision)
        finally:
            upload.discard()

    def push_later(self, upload: Upload, message: str) -> Future[CommitInfo]:
        """In the background, after any earlier ones."""
        return _background.submit(self.push, upload, message)

    def _stale(self, upload: Upload) -> list[str]:
        """What an earlier push of ours left, and this one does not replace. Other people's files stay."""
        present = set(self.api.list_repo_files(self.id, revision=self.revision))
        ours = set(_ONLY_WE_WRITE)
        if upload.prefix + FILE_LIST in present:
            path = self.api.hf_hub_download(
                self.id, upload.prefix + FILE_LIST, revision=self.revision, cache_dir=upload.scratch / "_earlier"
            )
            listing = json.loads(Path(path).read_bytes())
            check_format_version(listing.get("format_version"), FORMAT_VERSION, f"{FILE_LIST} of {self.id}")
            ours.update(listing["files"])
        return sorted(name for name in ours - upload.files.keys() if upload.prefix + name in present)
