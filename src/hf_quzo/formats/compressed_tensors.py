"""`export_compressed_tensors`: the codes as they are, in the packed format that vLLM and transformers read."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.formats.float_model import exporting_to, float_state, merged_codes
from hf_quzo.modeling.recipes import BLOCK
from hf_quzo.quant.fitting import fit_codes, stored_grid
from hf_quzo.quant.frozen import QuantExperts
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.repositories import WEIGHTS_FILE

NEGLIGIBLE = 0.02  # of a step: what rounding a shift to half precision can move it by
# vLLM's kernels take even grids of 4 bits, or of 8 without a zero point, with these groups or a scale for each row.
GRIDS = ("int8", "int4", "int2", "Q8_0", "Q5_0", "Q4_0", "Q4_1")
GROUP_SIZES = (128, 64, 32)
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}  # vLLM loads these as one layer
_NOT_LINEAR = "compressed-tensors takes plain linear layers, which this model lacks. Export it as float."


@torch.no_grad()
def export_compressed_tensors(model: Any, folder: str | Path) -> list[str]:
    """Write the blocks' layers as packed integers and the rest in float, and return what was not exact.

    Args:
        model: A model with integer weights. It is left as it is.
        folder: Where to write.

    Example:
        ```python
        print(export_compressed_tensors(load_model("out"), "out-vllm"))
        ```
    """
    with exporting_to(folder, model) as draft:
        model, notes = merged_codes(model)
        head = model.get_output_embeddings()
        layers = {name: layer.matrix for name, layer in quantized_layers(model).items() if layer is not head}
        _check_grids(model, layers)
        plain, state = float_state(model, None, {f"{name}.weight" for name in layers})
        if not all(isinstance(plain.get_submodule(name), nn.Linear) for name in layers):
            raise QuZOError(_NOT_LINEAR)
        needs_more_bits = not all(map(_has_whole_zero_points, layers.values()))
        if needs_more_bits:
            notes.append("compressed-tensors needs whole zero points, so the layers were written with 8 bits.")
        schemes = {}
        for name, codes in layers.items():
            tensors, schemes[name] = _packed(_in_eight_bits(codes) if needs_more_bits else codes, model.dtype)
            state |= {f"{name}.weight_{part}": tensor.cpu().contiguous() for part, tensor in tensors.items()}
        linear = [name for name, part in plain.named_modules() if isinstance(part, nn.Linear)]
        plain.config.architectures = [type(plain).__name__]
        plain.config.dtype = model.dtype
        plain.config.quantization_config = _description(schemes, linear)
        plain.config.save_pretrained(draft)
        if plain.can_generate():
            plain.generation_config.save_pretrained(draft)
        once = {id(tensor): name for name, tensor in reversed(state.items())}  # tied weights are stored once
        save_file({name: state[name] for name in once.values()}, draft / WEIGHTS_FILE, {"format": "pt"})
    return notes


def _check_grids(model: nn.Module, layers: dict[str, Layout]) -> None:
    if any(isinstance(part, QuantExperts) for part in model.modules()):
        raise QuZOError(_NOT_LINEAR)
    if others := sorted({codes.grid.name for codes in layers.values()} - set(GRIDS)):
        raise QuZOError(f"vLLM cannot load {', '.join(others)} as compressed-tensors. Use --format gguf or float.")


def _description(schemes: dict[str, dict[str, Any]], linear: list[str]) -> dict[str, Any]:
    for name in linear:
        parent, _, leaf = name.rpartition(".")
        partner = f"{parent}.{_FUSED.get(leaf, leaf)}"
        if partner in linear and schemes.get(name) != schemes.get(partner):
            raise QuZOError(f"vLLM joins {name} to {partner}, which has another type. Use --format gguf or float.")
    targets = defaultdict[str, list[str]](list)
    for name, scheme in schemes.items():
        targets[json.dumps(scheme)].append(name)
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{index}": {"targets": names if len(targets) > 1 else ["Linear"], "weights": json.loads(scheme)}
            for index, (scheme, names) in enumerate(targets.items())
        },
        "ignore": [name for name in linear if name not in schemes],
    }


def _has_whole_zero_points(codes: Layout) -> bool:
    scale, shift = codes.scale_and_shift(slice(0, codes.shape[0]))
    if shift is None:
        return True
    zero = shift.float() / scale.float()
    return bool((zero.round().clamp(0, 15) - zero).abs().max() <= NEGLIGIBLE)


def _in_eight_bits(codes: Layout) -> Layout:
    return fit_codes(codes.dequantize(), stored_grid("int8" if codes.shape[1] % BLOCK else "Q8_0"))


def _packed(codes: Layout, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A layer's tensors and its scheme."""
    height, width = codes.shape
    whole = slice(0, height)
    bits = 4 if codes.grid.bits <= 4 else 8
    scale, shift = codes.scale_and_shift(whole)
    scheme: dict[str, Any] = {"num_bits": bits, "type": "int", "symmetric": shift is None, "strategy": "channel"}
    repeats = 1
    if codes.group_size != width:
        size = next(size for size in GROUP_SIZES if codes.group_size % size == 0)
        scheme |= {"strategy": "group", "group_size": size}
        repeats = codes.group_size // size
    levels = codes.read(whole).view(codes.shape)
    if shift is None:
        levels += 2 ** (bits - 1)
    tensors = {
        "packed": _words(levels, bits),
        "scale": scale.view(height, -1).repeat_interleave(repeats, 1).to(dtype),
        "shape": torch.tensor(codes.shape),
    }
    if shift is not None:
        zero = (shift.float() / scale.float()).round().view(height, -1).repeat_interleave(repeats, 1)
        tensors["zero_point"] = _words(zero.T, bits).T
    return tensors, scheme


def _words(values: Tensor, bits: int) -> Tensor:
    """Each row's unsigned values in int32 words, the first in the lowest bits."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % (32 // bits))).to(torch.uint8)
    return (padded if bits == 8 else padded[:, ::2] | padded[:, 1::2] << 4).contiguous().view(torch.int32)
