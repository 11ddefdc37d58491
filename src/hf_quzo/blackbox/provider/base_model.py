"""Which model a generator was trained for, and where this machine keeps it.

A generator's folder is passed on, so it names a local model by the last part of its path alone. The whole path stays in
the user's cache, under the generator's fingerprint.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import platformdirs

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.adapters import fingerprint, revision_of
from hf_quzo.modeling.plugin import describe
from hf_quzo.sharing import public_name
from hf_quzo.workflow.files.opening import model_name, open_model, open_tokenizer


def joint_fingerprint(codes_sha256: str, generator: Any) -> str:
    """Of a model and a generator together. A vector is valid for one."""
    digest = hashlib.sha256(codes_sha256.encode())
    for tensor in generator.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def record_base(generator: Any, model: Any, name: str) -> None:
    quantization = describe(model)
    is_local = Path(name).exists()
    generator.base = {
        "name": f"./{public_name(name)}" if is_local else name,  # so that it is never taken for a Hub id
        "weights": quantization.weights,
        "activations": quantization.activations,
        "dtype": str(model.dtype).removeprefix("torch."),
        "codes_sha256": fingerprint(model),
        "revision": revision_of(model),
        "recipe": quantization.recipe,
    }
    if is_local:
        with contextlib.suppress(OSError):  # with a read-only cache, `serve` asks for --model
            file = _path_file(generator)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(Path(name).resolve()), encoding="utf-8")


def open_base(generator: Any, given: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer. `given` says where they are, if they have moved."""
    base = generator.base
    name = model_name(given or _local_path(generator) or base["name"])
    revision = base.get("revision") if name == base["name"] else None
    quantization = {key: base[key] for key in ("weights", "activations", "dtype")}
    try:
        model = open_model(name, recipe=base.get("recipe", 1), revision=revision, **quantization)
    except QuZOError as error:
        if given:
            raise
        raise QuZOError(f"{error} If the generator's model is elsewhere on this machine, give it as --model.") from None
    if fingerprint(model) != base["codes_sha256"]:
        raise QuZOError(f"{name} is not the model that the generator was trained for. Give that one as --model.")
    return model, open_tokenizer(name, revision=revision)


def _local_path(generator: Any) -> str | None:
    try:
        return _path_file(generator).read_text(encoding="utf-8")
    except OSError:
        return None


def _path_file(generator: Any) -> Path:
    folder = platformdirs.user_cache_path("hf_quzo") / "base_models"
    return folder / joint_fingerprint(generator.base["codes_sha256"], generator)
