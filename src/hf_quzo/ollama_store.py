"""Reads a model out of Ollama's local store. Nothing is ever written there, and Ollama need not be running."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError

PREFIX = "ollama:"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Linux's installer keeps it
_LIBRARY = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    """What a Modelfile gave a model.

    Args:
        name: As `ollama run` takes it.
        weights: The GGUF file.
        projector: The GGUF file of its vision half, if that is apart.
        template: In Go's template language.
        system: The system prompt of a chat that has none.
        messages: Those that go before every chat.
        parameters: Such as `temperature`, and the list `stop`.
        commands: `RENDERER` and `PARSER`, which name code in Ollama that stands in for a template.
    """

    name: str
    weights: Path
    projector: Path | None
    template: str
    system: str
    messages: list[dict[str, str]]
    parameters: dict[str, Any]
    commands: dict[str, str]


def names_ollama(name: str) -> bool:
    return name.lower().startswith(PREFIX) and not Path(name).exists()


def read_ollama_model(name: str) -> OllamaModel:
    """`name` is `ollama:NAME`, where NAME is as `ollama list` shows it. The tag may be left out for `latest`."""
    name = name[len(PREFIX) :].removeprefix("//")
    manifest = _find_manifest(name)
    try:
        return _read_manifest(name, manifest)
    except QuZOError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise QuZOError(f"Ollama's model {name} cannot be read ({error}). Pull or create it again.") from None


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama/models", _SERVICE_STORE]


def _find_manifest(name: str) -> Path:
    listed = {_short_name(path): path for store in reversed(_stores()) for path in store.glob("manifests/*/*/*/*")}
    wanted = name.lower().removeprefix(f"{_LIBRARY[0]}/").removeprefix(f"{_LIBRARY[1]}/")
    for short, path in listed.items():
        if short.lower() in (wanted, f"{wanted}:latest"):
            return path
    raise QuZOError(
        f"Ollama has no model {name} in {_stores()[0]}. Run `ollama pull {name}`, or set OLLAMA_MODELS to its store. "
        f"It has: {', '.join(sorted(listed)) or 'none'}."
    )


def _short_name(manifest: Path) -> str:
    path = "/".join(manifest.parts[-4:-1]).removeprefix(f"{_LIBRARY[0]}/").removeprefix(f"{_LIBRARY[1]}/")
    return f"{path}:{manifest.name}"


def _read_manifest(name: str, path: Path) -> OllamaModel:
    def blob(layer: dict[str, str]) -> Path:
        if not re.fullmatch("sha256[:-][0-9a-f]{64}", layer["digest"]):
            raise ValueError(f"{layer['digest']!r} is no digest")
        return path.parents[4] / "blobs" / layer["digest"].replace(":", "-")

    manifest = json.loads(path.read_bytes())
    layers = {layer["mediaType"].removeprefix(_LAYER): blob(layer) for layer in manifest["layers"] or ()}
    if "model" not in layers:
        raise QuZOError(f"Ollama's model {name} has no GGUF file on this machine. Pull a tag that runs locally as one.")
    if "adapter" in layers:
        raise QuZOError(f"Ollama's model {name} has an ADAPTER, which hf_quzo cannot apply. Give its base model.")
    if not layers["model"].is_file():
        raise ValueError("its weights are missing")
    texts = {kind: layers[kind].read_bytes().decode() for kind in layers.keys() - {"model", "projector"}}
    config = json.loads(blob(manifest["config"]).read_bytes())
    return OllamaModel(
        name=name,
        weights=layers["model"],
        projector=layers.get("projector"),
        template=texts.get("template", texts.get("prompt", "")),
        system=texts.get("system", ""),
        messages=json.loads(texts.get("messages", "[]")),
        parameters=json.loads(texts.get("params", "{}")),
        commands={key.upper(): config[key] for key in ("renderer", "parser") if config.get(key)},
    )
