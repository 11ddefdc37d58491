"""Reading safetensors files without keeping them in memory."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import WEIGHTS_FILE, WEIGHTS_INDEX, find_file, find_optional_file


def open_weights(path: str | Path, **options: Any) -> Any:
    """Reads without mapping the file. Mapped pages stay resident, which would hold a whole float checkpoint."""
    try:
        return safe_open(path, **{"framework": "pt", **options, "backend": "pread"})
    except SafetensorError as error:
        raise QuZOError(f"{path} is truncated or damaged ({error}). Use another copy of it.") from error


def lazy_tensors(name: str, **hub: Any) -> dict[str, Any] | None:
    """A model's tensors, each read when it is indexed. None if it has no safetensors files."""
    if (single := find_optional_file(name, WEIGHTS_FILE, **hub)) is not None:
        paths = [single]
    elif (index := find_optional_file(name, WEIGHTS_INDEX, **hub)) is not None:
        paths = []
        for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            if (path := find_file(name, shard, **hub)) is None:
                raise QuZOError(f"{name} lacks {shard}, so it is incomplete. Copy or download it again.")
            paths.append(path)
    else:
        return None
    return {key: file.get_slice(key) for file in map(open_weights, paths) for key in file.keys()}
