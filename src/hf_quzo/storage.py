"""The one way in which hf_quzo writes: beside the destination, flushed, and then renamed into place.

A folder may also hold the user's own files, so it cannot be swapped whole. Its entries are renamed one by one under a
journal, and a write that was cut short is undone by whoever next opens the folder.
"""

import contextlib
import errno
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_quzo.errors import QuZOError

STAGING = "_saving"
LOCK = "_quzo.lock"
_JOURNAL = "journal.json"
_NEW = "new"
_OLD = "old"
_PATIENCE = 30.0  # seconds that a reader waits for a writer to finish renaming
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
# torch, safetensors and tokenizers each report a failed write with an error of their own.
_FAILED_WRITE = ("I/O error", "os error", "enforce fail", "file write failed")


def refuse_inputs(destination: str | Path, *inputs: object) -> None:
    """Raise if `destination` is one of the `inputs` that are paths, however either is spelled."""
    target = Path(destination).expanduser().resolve()
    for source in (Path(name).expanduser().resolve() for name in inputs if isinstance(name, str | Path) and name):
        if target.exists() and source.exists() and target.samefile(source):
            raise QuZOError(f"{destination} is an input of this run, which must stay as it is. Write somewhere else.")


def files_in(folder: Path) -> list[str]:
    """The relative names of all its files, in subfolders too."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextlib.contextmanager
def writing_file(path: str | Path) -> Iterator[Path]:
    """Yield a draft that takes the path's place once it is whole."""
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        with _explaining_failure(path):
            draft.touch(exist_ok=False)
            mode = (path if path.exists() else draft).stat().st_mode
            yield draft
            _flush(draft, mode)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, document: dict[str, Any]) -> None:
    with writing_file(path) as draft:
        draft.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextlib.contextmanager
def writing_folder(folder: str | Path, outdated: Callable[[Path], Iterable[Path]] = lambda draft: ()) -> Iterator[Path]:
    """Yield an empty draft, whose files all arrive in `folder` or none does. The folder's other files stay.

    `outdated` is shown the finished draft, and names what of our own making must leave `folder` at the same time.
    """
    folder = Path(folder).expanduser()
    staging = folder / STAGING
    with locked(folder), _explaining_failure(folder):
        _undo(folder)
        try:
            draft = staging / _NEW
            draft.mkdir(parents=True)
            mode = draft.stat().st_mode & 0o666  # what the umask allows; safetensors would keep its files private
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                _flush(path, mode)
            leaving = [path.relative_to(folder) for path in outdated(draft)]
            arriving = list(_entries(draft, folder, leaving))
            write_json(staging / _JOURNAL, {"arriving": [name.as_posix() for name in arriving]})
            # All that is old goes first, so that no reader finds old and new files side by side.
            for name in (*leaving, *arriving):
                if os.path.lexists(folder / name):
                    _move(folder / name, staging / _OLD / name)
            for name in arriving:
                _move(draft / name, folder / name)
            (staging / _JOURNAL).unlink()
        finally:
            _undo(folder)


def recover(folder: str | Path) -> None:
    """Bring back what the folder held before a write that was killed while it was renaming."""
    if Path(folder, STAGING, _JOURNAL).is_file():
        with locked(folder, _PATIENCE):
            _undo(Path(folder))


@contextlib.contextmanager
def locked(folder: str | Path, patience: float = 0) -> Iterator[None]:
    """Keep other processes and threads from writing to the folder. It is created, and removed again if left empty."""
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise QuZOError(f"{folder} is a file. Give a folder to write to.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise QuZOError(f"Another run is writing to {folder}. Wait for it to end, or give another folder.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes the file on release, and a used folder is not empty
            if lock.lock_counter == 1:
                (folder / LOCK).unlink()
                if is_new:
                    folder.rmdir()
        lock.release()


def _entries(draft: Path, folder: Path, leaving: list[Path], within: Path = Path()) -> Iterator[Path]:
    """A subfolder moves in one rename, unless it has to join one that stays."""
    for name in (within / path.name for path in sorted((draft / within).iterdir())):
        if name in leaving or not (folder / name).is_dir():
            yield name
        elif (draft / name).is_dir():
            yield from _entries(draft, folder, leaving, name)
        else:
            raise QuZOError(f"{folder / name} is a folder, where a file of that name must go. Move it away.")


def _undo(folder: Path) -> None:
    """Safe to repeat, should it be cut short itself. Without a journal there is only a draft to clear away."""
    staging = folder / STAGING
    journal = staging / _JOURNAL
    if journal.is_file():
        for name in json.loads(journal.read_bytes())["arriving"]:
            # A folder from elsewhere could bring a journal that points outside it.
            is_inside = (folder / name).parent.resolve().is_relative_to(folder.resolve())
            if is_inside and not (staging / _NEW / name).exists():
                _move(folder / name, staging / _NEW / name)
        for path in [path for path in (staging / _OLD).rglob("*") if path.is_symlink() or not path.is_dir()]:
            _move(path, folder / path.relative_to(staging / _OLD))
        journal.unlink()
    shutil.rmtree(staging, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _flush(path: Path, mode: int) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.chmod(mode)


@contextlib.contextmanager
def _explaining_failure(destination: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_a_write = isinstance(error, OSError) and error.errno in _NO_ROOM
        if not is_a_write and not any(sign in str(error) for sign in _FAILED_WRITE):
            raise
        raise OSError(f"Could not write to {destination}; is the disk full? Earlier files are intact.") from error
