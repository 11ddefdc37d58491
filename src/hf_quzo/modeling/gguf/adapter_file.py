"""A GGUF adapter: low-rank changes to a file's tensors, for `llama-server --lora` and Ollama's `ADAPTER`."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from hf_quzo.gguf_file import GGUFFile, write_gguf
from hf_quzo.modeling.gguf.tensor_map import TensorMap


def write_adapter(
    path: Path, base: GGUFFile, tensor_map: TensorMap, factors: Mapping[str, tuple[Tensor, Tensor]]
) -> None:
    """Each tensor that `factors` names in the base changes by left·right, whose rows are in the model's order."""
    tensors = []
    for key, (left, right) in factors.items():
        tensors.append((f"{key}.lora_a", right.float().cpu().numpy(), "F32"))
        tensors.append((f"{key}.lora_b", tensor_map.rows_for_file(key, left).float().cpu().numpy(), "F32"))
    # With an alpha of 0, llama.cpp scales the product by nothing but the user's own factor.
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}
    write_gguf(path, base.metadata["general.architecture"], metadata, tensors)
