"""`TensorMap`: how a model's parameters and a file's tensors differ in their names, rows and values."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.gguf.architectures import ARCHITECTURES

# Parameters that the `gguf` package's table lacks, by the ends of their names.
_IN_A_BLOCK = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class TensorMap:
    architecture: str
    config: Any

    def key_of(self, name: str) -> str | None:
        """A parameter's name in a file, if it has a place there."""
        found = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        if found and found[2] in _IN_A_BLOCK:
            return f"blk.{found[1]}.{_IN_A_BLOCK[found[2]]}"
        return _names(self.architecture, self.config.num_hidden_layers).get_name(name, (".weight", ".bias"))

    def row_order(self, key: str, rows: int) -> Tensor | None:
        """For each of a parameter's rows, the file's row that holds it. None where the two agree."""
        kind = key.split(".")[2] if key.startswith("blk.") else key
        if ARCHITECTURES[self.architecture].adjacent_pairs and kind in ("attn_q", "attn_k"):
            head_dim = getattr(self.config, "head_dim", None)
            head_dim = head_dim or self.config.hidden_size // self.config.num_attention_heads
            return torch.arange(rows).view(-1, head_dim // 2, 2).mT.flatten()
        heads = self.value_head_order()
        if heads is None:
            return None
        if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return heads
        if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # the values' rows come last
            order = torch.arange(rows)
            values = order[-len(heads) * self.config.linear_value_head_dim :]
            values.copy_(values.view(len(heads), -1)[heads].flatten())
            return order
        return None

    def value_head_order(self) -> Tensor | None:
        """In Qwen3.5's linear attention, transformers groups the value heads by key head, and a file takes turns."""
        key_heads = getattr(self.config, "linear_num_key_heads", None)
        if key_heads is None or key_heads == self.config.linear_num_value_heads:
            return None
        return torch.arange(self.config.linear_num_value_heads).view(-1, key_heads).T.flatten()

    def rows_for_file(self, key: str, rows: Tensor) -> Tensor:
        order = self.row_order(key, len(rows))
        return rows if order is None else rows[order.argsort().to(rows.device)]

    def rows_for_model(self, key: str, rows: Tensor) -> Tensor:
        order = self.row_order(key, len(rows))
        return rows if order is None else rows[order]

    def values_for_model(self, key: str, values: Tensor) -> Tensor:
        values = self.rows_for_model(key, values)
        if key.endswith(".ssm_a"):
            return values.neg().log()
        return values - self.stored_offset(key)

    def stored_offset(self, key: str) -> float:
        """What a file adds to a parameter."""
        is_offset = key.endswith("norm.weight") and not key.endswith("ssm_norm.weight")
        return 1.0 if is_offset and ARCHITECTURES[self.architecture].norms_add_one else 0.0


@functools.cache
def _names(architecture: str, blocks: int) -> Any:
    import gguf

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(numbers[architecture], blocks)
