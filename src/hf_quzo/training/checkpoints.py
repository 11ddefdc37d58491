"""Checkpoints that appear whole or not at all, and that are checked before anything is taken from them."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_quzo.digests import file_digest
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.modeling import adapters, load_model
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.layers import set_activations
from hf_quzo.modeling.plugin import describe
from hf_quzo.modeling.quantization_record import FORMAT_VERSION as RECORD_VERSION
from hf_quzo.modeling.recipes import adopt_modules, modules_of, shares_codes
from hf_quzo.modeling.structure import block_layers, has_adapter, plain_name, without_peft
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.repositories import BASE_RECORD, CHECKPOINT_MANIFEST, checkpoints_in

logger = logging.getLogger(__name__)

TRAINED_PARAMETERS = "trained_parameters.safetensors"
FORMAT_VERSION = 2


class DamagedCheckpoint(QuZOError):
    """A file of a checkpoint is not as it was written."""


def seal(folder: Path, model: nn.Module, extras: dict[str, Any]) -> None:
    """Record every file's size and checksum."""
    record = describe(without_peft(model))
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    manifest = {
        "format_version": FORMAT_VERSION,
        "files": {name: path.stat().st_size for name, path in paths.items()},
        "sha256": {name: file_digest(path) for name, path in paths.items()},
        "weights": record.weights,
        "activations": record.activations,
    }
    (folder / CHECKPOINT_MANIFEST).write_text(json.dumps(manifest | extras, indent=2))


def latest_whole(run: Path) -> Path | None:
    """The run's latest checkpoint that is undamaged. If all are damaged, the latest one's error is raised."""
    faults = []
    for folder in reversed(checkpoints_in(run)):
        try:
            read_manifest(folder)
        except DamagedCheckpoint as fault:
            faults.append(fault)
            continue
        if faults:
            logger.warning("%s Going on from %s.", faults[0], folder)
        return folder
    if faults:
        raise faults[0]
    return None


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / CHECKPOINT_MANIFEST).is_file():
        raise DamagedCheckpoint(
            f"{folder} has no {CHECKPOINT_MANIFEST}, so it is not a whole hf_quzo checkpoint. Resume from another."
        )
    manifest = _read_json(folder / CHECKPOINT_MANIFEST)
    check_format_version(manifest.get("format_version"), FORMAT_VERSION, str(folder / CHECKPOINT_MANIFEST))
    for name, size in manifest["files"].items():
        path = folder / name
        checksum = manifest.get("sha256", {}).get(name)
        if name == "README.md":
            continue
        if name.endswith(".json") and path.is_file():
            _check_json(path)
        elif not path.is_file() or path.stat().st_size != size:
            raise DamagedCheckpoint(f"{path} is missing or truncated. Resume from an earlier checkpoint.")
        elif checksum and file_digest(path) != checksum:
            raise DamagedCheckpoint(f"{path} is damaged: its checksum has changed. Resume from an earlier checkpoint.")
    return manifest


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise DamagedCheckpoint(f"{path} is truncated or damaged. Resume from an earlier checkpoint.") from None


def _check_json(path: Path) -> None:
    """People edit these by hand, so their size says nothing."""
    content = _read_json(path)
    if path.name == "config.json" and "quantization_config" in content:
        check_format_version(content["quantization_config"].get("format_version"), RECORD_VERSION, str(path))
    if path.name == BASE_RECORD:
        check_format_version(content.get("format_version"), adapters.FORMAT_VERSION, str(path))


def check_fits(model: Any, folder: Path, manifest: dict[str, Any]) -> None:
    weights = describe(without_peft(model)).weights
    if manifest["weights"] != weights:
        raise QuZOError(f"{folder} holds {manifest['weights']} weights and the model has {weights}. Set `weights`.")
    if has_adapter(model) != (folder / TRAINED_PARAMETERS).is_file():
        needs = "no adapter" if has_adapter(model) else "an adapter"
        raise QuZOError(f"{folder} is from a run with {needs}. Resume with the same `peft_config` as that run.")


@torch.no_grad()
def restore(model: Any, folder: Path, manifest: dict[str, Any]) -> None:
    """Load a checkpoint's weights in place, one tensor at a time."""
    _follow_recipe(model, folder)
    if has_adapter(model):
        _restore_adapter(model, folder)
    elif source := gguf_source(model):
        source.restore(model, folder)
    else:
        _restore_codes(model, folder)
    set_activations(model, manifest["activations"])


def _follow_recipe(model: Any, folder: Path) -> None:
    """A model that is quantized afresh today may have other grids than the one that an earlier run began with."""
    path = folder / (BASE_RECORD if has_adapter(model) else "config.json")
    saved = _read_json(path) if path.is_file() else {}
    theirs = saved.get("quantization_config", saved).get("modules", {})
    ours = modules_of(model)
    if theirs != ours and theirs and set(map(plain_name, block_layers(model))) <= theirs.keys() <= ours.keys():
        adopt_modules(model, load_model(folder))


def _restore_adapter(model: Any, folder: Path) -> None:
    if json.loads((folder / BASE_RECORD).read_bytes())["codes_sha256"] != adapters.fingerprint(model):
        raise QuZOError(f"{folder} was trained on another base model. Resume with the model that it began with.")
    file = open_weights(folder / TRAINED_PARAMETERS)
    parameters = _trainable(model)
    saved_shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}
    if saved_shapes != {key: list(parameter.shape) for key, parameter in parameters.items()}:
        raise QuZOError(f"{folder} holds another kind of adapter. Resume with the same `peft_config` as that run.")
    for key, parameter in parameters.items():
        parameter.copy_(file.get_tensor(key))


def _restore_codes(model: Any, folder: Path) -> None:
    files = [open_weights(path) for path in sorted(folder.glob("model*.safetensors"))]
    saved = {key: file for file in files for key in file.keys()}
    layers = quantized_layers(model)
    state = model.state_dict()
    head = model.get_output_embeddings() if shares_codes(model) else None
    shapes = {key: list(tensor.shape) for key, tensor in state.items() if key in saved and ".pending_" not in key}
    lacking = [name for name, layer in layers.items() if f"{name}.codes" not in saved and layer is not head]
    misshapen = [key for key, shape in shapes.items() if saved[key].get_slice(key).get_shape() != shape]
    if differing := lacking + misshapen:
        raise QuZOError(f"{folder} is from another model: it does not match at {differing[0]}.")
    for key in shapes:
        state[key].copy_(saved[key].get_tensor(key))
    for name, layer in layers.items():
        layer.tuned = True
        for part in ("pending_left", "pending_right"):
            key = f"{name}.{part}"
            file = saved.get(key)
            setattr(layer, part, None if file is None else file.get_tensor(key).to(layer.codes.device, copy=True))


def save_trained_parameters(model: Any, folder: Path) -> None:
    """PEFT's own file will not do for resuming: it holds a prompt encoder's output and not its parameters."""
    save_file(_trainable(model), folder / TRAINED_PARAMETERS)


def _trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.data for name, parameter in model.named_parameters() if parameter.requires_grad}
