"""Keeps this machine's paths out of the files that are pushed, exported or passed on."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from hf_quzo.repositories import ADAPTER_CONFIG

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_REMOTE_GGUF = re.compile(r"ollama:.+|(https://)?(hf|huggingface)\.co/.+|\w[\w.-]*/\w[\w.-]*:[\w.-]+")
# The libraries' settings that can hold a path. A key of another name may be a label or a token, such as "/".
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)s?$|^(run_name|resume_from_checkpoint|best_model_checkpoint)$")


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(".gguf") and not Path(name).exists()


def is_remote(name: str) -> bool:
    """Whether others can fetch the model by this name: from the Hub, or with Ollama."""
    return is_hub_id(name) or (bool(_REMOTE_GGUF.fullmatch(name)) and not Path(name).exists())


def public_name(name: str | os.PathLike[str]) -> str:
    """A remote name as it is, and of a local path only the last part."""
    name = os.fspath(name)
    if not name or is_remote(name):
        return name
    return PureWindowsPath(os.path.abspath(name)).name  # noqa: PTH100 (resolving a link would show its target)


def without_local_paths(value: Any, key: object = "") -> Any:
    """A copy of nested settings, with `public_name` in place of each path."""
    if isinstance(value, Mapping):
        return {name: without_local_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [without_local_paths(item, key) for item in value]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _PATH_KEY.search(str(key))):
        return public_name(value)
    return value


def shareable_json(path: Path) -> bytes:
    """The content of a JSON file of settings, without its paths. A file that has none keeps its bytes."""
    content = path.read_bytes()
    settings = json.loads(content)
    shareable = without_local_paths(settings)
    return content if shareable == settings else json.dumps(shareable, indent=2).encode() + b"\n"


def remove_local_paths(draft: Path) -> None:
    """Rewrite the configs of a folder that is being saved. An adapter's stays, or its base could not be found here."""
    for path in draft.rglob("*config.json"):
        if path.name != ADAPTER_CONFIG:
            path.write_bytes(shareable_json(path))
