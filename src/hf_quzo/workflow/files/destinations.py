"""The file that `--output` names. One that holds anything of the user's is replaced only when they ask."""

import contextlib
from pathlib import Path

import platformdirs

from hf_quzo.digests import file_digest, json_digest
from hf_quzo.errors import QuZOError
from hf_quzo.repositories import BASE_RECORD
from hf_quzo.storage import refuse_inputs
from hf_quzo.tasks.files.sources import documents_in, paths_in, split_files
from hf_quzo.workflow.files.output import RUN_FILES, WEIGHTS_FILES

_VECTOR_FILE = "vector.json"


def check_destination(output: str | Path, *inputs: object, overwrite: bool) -> None:
    """An input that is a folder stands for the files that are read from it: a model's own, splits or documents."""
    path = Path(output).expanduser()
    if path.is_dir():
        raise QuZOError(f"{output} is a folder. Give a file as --output.")
    sources = [path for source in inputs for path in paths_in(source)]
    refuse_inputs(output, *sources, *(file for source in sources if source.is_dir() for file in _files_read(source)))
    if path.is_file() and path.stat().st_size and not overwrite and not _is_as_we_left_it(path):
        raise QuZOError(
            f"{output} exists, and is not an unedited output of hf_quzo. Give another --output, or add --overwrite."
        )


def note_as_ours(output: str | Path) -> None:
    """So that the same command can be run again. A table has no place for a mark, so the user's cache holds it."""
    path = Path(output).expanduser()
    with contextlib.suppress(OSError):  # without the note, the next run only asks for --overwrite
        _note_for(path).parent.mkdir(parents=True, exist_ok=True)
        _note_for(path).write_text(file_digest(path))


def _is_as_we_left_it(path: Path) -> bool:
    return _note_for(path).is_file() and _note_for(path).read_text() == file_digest(path)


def _note_for(path: Path) -> Path:
    return platformdirs.user_cache_path("hf_quzo") / "outputs" / json_digest(str(path.resolve()))


def _files_read(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in (*WEIGHTS_FILES, _VECTOR_FILE)):
        return [folder / name for name in (*RUN_FILES, *WEIGHTS_FILES, BASE_RECORD, _VECTOR_FILE)]
    return [path for split in split_files(folder) for path in split] + documents_in(folder)
