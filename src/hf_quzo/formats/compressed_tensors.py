"""`export_compressed_tensors`: the codes as they are, in the packed format that vLLM and transformers read."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.formats.float_model import exporting_to, float_state, merged_codes
from hf_quzo.quant.frozen import QuantExperts
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.linear import quantized_layers
from hf_quzo.repositories import WEIGHTS_FILE

NEGLIGIBLE = 0.02  # of a step: what rounding a shift to half precision can move it by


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
        layers = {
            name: layer for name, layer in quantized_layers(model).items() if layer is not model.get_output_embeddings()
        }
        plain, state = float_state(model, None, {f"{name}.weight" for name in layers})
        if any(isinstance(part, QuantExperts) for part in model.modules()) or not all(
            isinstance(plain.get_submodule(name), torch.nn.Linear) for name in layers
        ):
            raise QuZOError("compressed-tensors takes plain linear layers, which this model lacks. Export it as float.")
        schemes, worst = defaultdict[str, list[str]](list), 0.0
        for name, layer in layers.items():
            tensors, scheme, error = _packed(layer.matrix, model.dtype)
            state |= {f"{name}.weight_{part}": tensor.cpu().contiguous() for part, tensor in tensors.items()}
            schemes[json.dumps(scheme)].append(name)
            worst = max(worst, error)
        linear = [name for name, part in plain.named_modules() if isinstance(part, torch.nn.Linear)]
        plain.config.architectures, plain.config.dtype = [type(plain).__name__], model.dtype
        plain.config.quantization_config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{index}": {"targets": names if len(schemes) > 1 else ["Linear"], "weights": json.loads(scheme)}
                for index, (scheme, names) in enumerate(schemes.items())
            },
            "ignore": [name for name in linear if name not in layers],
        }
        plain.config.save_pretrained(draft)
        if plain.can_generate():
            plain.generation_config.save_pretrained(draft)
        once = {id(tensor): name for name, tensor in reversed(state.items())}  # tied weights are stored once
        save_file({name: state[name] for name in once.values()}, draft / WEIGHTS_FILE, {"format": "pt"})
    if worst > NEGLIGIBLE:
        notes.append(
            f"compressed-tensors needs whole zero points, so groups moved by up to {worst:.2f} of a step, which is not "
            "exact. Score the result, or use --format gguf."
        )
    return notes


def _packed(codes: Layout, dtype: torch.dtype) -> tuple[dict[str, Tensor], dict[str, Any], float]:
    """A layer's tensors and its scheme, and the most by which a zero point was rounded, in steps."""
    whole, bits = slice(0, codes.shape[0]), 4 if codes.grid.bits <= 4 else 8
    scale, shift = codes.scale_and_shift(whole)
    grouping = (
        {"strategy": "channel"}
        if codes.group_size == codes.shape[1]
        else {"strategy": "group", "group_size": codes.group_size}
    )
    scheme = {"num_bits": bits, "type": "int", "symmetric": shift is None, **grouping}
    tensors = {
        "packed": _words(codes.read(whole).view(codes.shape) + 2 ** (bits - 1) * (shift is None), bits),
        "scale": scale.view(codes.shape[0], -1).to(dtype),
        "shape": torch.tensor(codes.shape),
    }
    if shift is None:
        return tensors, scheme, 0.0
    wanted = (shift.float() / scale.float()).view(codes.shape[0], -1)
    zero = wanted.round().clamp(0, 2**bits - 1)
    return tensors | {"zero_point": _words(zero.T, bits).T}, scheme, float((zero - wanted).abs().max())


def _words(values: Tensor, bits: int) -> Tensor:
    """Each row's unsigned values in int32 words, the first in the lowest bits."""
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % (32 // bits))).to(torch.uint8)
    return (padded if bits == 8 else padded[:, ::2] | padded[:, 1::2] << 4).contiguous().view(torch.int32)
