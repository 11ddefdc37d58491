"""Digests of files, by which a run knows its checkpoints and its model again."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import ADAPTER_CONFIG, GGUF_FILE, PENDING_FILE, base_of, find_file, find_gguf

_MODEL_FILES = ("config.json", "*model*.safetensors", "pytorch_model*.bin", GGUF_FILE, PENDING_FILE, ADAPTER_CONFIG)


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_files_digest(name: str, **hub: Any) -> str | None:
    """Of the weights and the config that a name stands for, wherever they lie. None if they are not on this machine."""
    try:
        paths = _model_files(name, hub | {"local_files_only": True}) if name else []
    except QuZOError:
        return None
    return json_digest(list(map(_remembered_digest, paths))) if paths else None


def _model_files(name: str, hub: dict[str, Any]) -> list[Path]:
    if not Path(name).is_dir() and (first := find_gguf(name, **hub)):
        parts = re.fullmatch(r"(.*)-\d+(-of-\d+\.gguf)", first.name)
        if parts is None:
            return [first]
        return sorted(
            path for path in first.parent.iterdir() if path.name.startswith(parts[1]) and path.name.endswith(parts[2])
        )
    for landmark in ("config.json", ADAPTER_CONFIG, GGUF_FILE):
        try:
            found = find_file(name, landmark, **hub)
        except QuZOError:  # not in the cache
            continue
        if found is None:
            continue
        paths = [path for pattern in _MODEL_FILES for path in sorted(found.parent.glob(pattern))]
        if landmark == ADAPTER_CONFIG:
            base, options = base_of(name)
            paths += _model_files(base, options | {"local_files_only": True}) if base else []
        return paths
    return []


def _remembered_digest(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # the Hub's cache names a large file after its SHA-256
    status = path.stat()
    return _digest_of_version(path, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _digest_of_version(path: Path, *_version: int) -> str:
    return file_digest(path)
