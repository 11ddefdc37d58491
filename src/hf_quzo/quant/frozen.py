"""Quantized embeddings and fused experts. They save memory, and are never tuned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant.layouts.blocks import Blocks
from hf_quzo.quant.views import read_only_view


class QuantTable(nn.Module):
    """A matrix of blocks whose rows are used a few at a time."""

    codes: Tensor
    anchor: Tensor

    def __init__(self, codes: Blocks, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.grid, self.shape, self._is_hf_initialized = codes.grid, codes.shape, True
        self.register_buffer("codes", codes.data)
        self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)  # follows `model.to(dtype)`

    @property
    def matrix(self) -> Blocks:
        return Blocks(self.grid, self.shape, self.codes)

    @property
    def weight(self) -> Tensor:
        return read_only_view(self.matrix, self.anchor.dtype)


class QuantEmbedding(QuantTable, nn.Embedding):  # type: ignore[misc, override]
    def __init__(self, codes: Blocks, original: Any) -> None:
        """`original` is the float embedding, whose weight is not read."""
        super().__init__(codes, original.weight.dtype)
        (self.num_embeddings, self.embedding_dim), self.padding_idx = codes.shape, original.padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self.scalar_embed_scale = getattr(original, "scalar_embed_scale", None)  # Gemma's
        self.float_class = type(original)

    def forward(self, input: Tensor) -> Tensor:
        rows = (
            self.matrix.rows(input.flatten()).dequantize().to(self.anchor.dtype).view(*input.shape, self.embedding_dim)
        )
        return rows if self.scalar_embed_scale is None else rows * rows.new_tensor(self.scalar_embed_scale)


class QuantExperts(nn.Module):
    """Stands in for transformers' fused experts. The matrices of all experts lie one above the other."""

    def __init__(self, inward: QuantTable, outward: QuantTable, count: int, act_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inward, self.outward, self.num_experts, self.act_fn = inward, outward, count, act_fn
        self.grid, self._is_hf_initialized = inward.grid, True

    @property
    def gate_up_proj(self) -> Tensor:
        return self.inward.matrix.dequantize().unflatten(0, (self.num_experts, -1))

    @property
    def down_proj(self) -> Tensor:
        return self.outward.matrix.dequantize().unflatten(0, (self.num_experts, -1))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Activations stay in float, where rounding them would drown the perturbations of `probe`'s copies."""
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, places = (top_k_index == expert).nonzero().T
            gate, up = self._product(self.inward, expert, hidden_states[tokens]).chunk(2, 1)
            output = self._product(self.outward, expert, self.act_fn(gate) * up)
            total = total.index_add(0, tokens, (output * top_k_weights[tokens, places, None]).to(total.dtype))
        return total

    def _product(self, table: QuantTable, expert: int, x: Tensor) -> Tensor:
        height = table.shape[0] // self.num_experts
        return x @ table.matrix.dequantize(slice(expert * height, (expert + 1) * height)).to(x.dtype).T
