"""Quantized modules that save memory and are never tuned: embeddings, experts, and layers of a frozen type."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant import matmul
from hf_quzo.quant.layouts.blocks import Blocks
from hf_quzo.quant.views import read_only_view


class QuantTable(nn.Module):
    """A matrix of blocks."""

    codes: Tensor
    anchor: Tensor

    def __init__(self, codes: Blocks, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.grid = codes.grid
        self.shape = codes.shape
        self.layout = type(codes)
        self._is_hf_initialized = True
        self.register_buffer("codes", codes.data)
        self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)  # follows `model.to(dtype)`

    @property
    def matrix(self) -> Blocks:
        return self.layout(self.grid, self.shape, self.codes)

    @property
    def weight(self) -> Tensor:
        return read_only_view(self.matrix, self.anchor.dtype)


class QuantEmbedding(QuantTable, nn.Embedding):  # type: ignore[misc, override]
    def __init__(self, codes: Blocks, original: Any) -> None:
        """`original` is the float embedding, whose weight is not read."""
        super().__init__(codes, original.weight.dtype)
        self.num_embeddings, self.embedding_dim = codes.shape
        self.padding_idx = original.padding_idx
        self.max_norm = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = False
        self.sparse = False
        self.scalar_embed_scale = getattr(original, "scalar_embed_scale", None)  # Gemma's
        self.float_class = type(original)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.matrix.rows(input.flatten()).dequantize()
        rows = rows.to(self.anchor.dtype).view(*input.shape, self.embedding_dim)
        return rows if self.scalar_embed_scale is None else rows * rows.new_tensor(self.scalar_embed_scale)


class FrozenLinear(QuantTable, nn.Linear):  # type: ignore[misc, override]
    """It is an `nn.Linear` so that PEFT wraps it as one."""

    def __init__(self, codes: Blocks, original: Any) -> None:
        """`original` is the float layer, whose weight is not read."""
        super().__init__(codes, original.weight.dtype)
        self.out_features, self.in_features = codes.shape
        self.register_parameter("bias", original.bias)

    def dequantize(self) -> Tensor:
        return self.matrix.dequantize()

    def forward(self, input: Tensor) -> Tensor:
        y = _TiledProduct.apply(input.reshape(-1, self.in_features), self.matrix)
        if self.bias is not None:
            y = y + self.bias
        return y.to(input.dtype).view(*input.shape[:-1], self.out_features)


class _TiledProduct(torch.autograd.Function):
    """x·Wᵀ, without ever holding the float weight, even for a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Blocks) -> Tensor:
        ctx.codes = codes
        with torch.autocast(x.device.type, enabled=False):
            return matmul.float_product(x, codes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return matmul.transposed_product(gradient, ctx.codes), None


class QuantExperts(nn.Module):
    """Stands in for transformers' fused experts. In each table, the experts' matrices lie one above the other.

    `inward` holds each expert's gate above its up projection or, if `up` is given, its gate alone.
    """

    def __init__(
        self,
        inward: QuantTable,
        outward: QuantTable,
        count: int,
        act_fn: Callable[..., Tensor],
        up: QuantTable | None = None,
    ) -> None:
        super().__init__()
        self.inward = inward
        self.outward = outward
        self.up = up
        self.num_experts = count
        self.act_fn = act_fn
        self.grid = inward.grid
        self._is_hf_initialized = True

    @property
    def gate_up_proj(self) -> Tensor:
        return torch.cat([self._in_float(table) for table in (self.inward, self.up) if table is not None], 1)

    @property
    def down_proj(self) -> Tensor:
        return self._in_float(self.outward)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Activations stay in float, where rounding them would drown the perturbations of `probe`'s copies."""
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, places = (top_k_index == expert).nonzero().T
            output = self._run(expert, hidden_states[tokens])
            total = total.index_add(0, tokens, (output * top_k_weights[tokens, places, None]).to(total.dtype))
        return total

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate, up = self._gate_and_up(expert, x)
        return self._product(self.outward, expert, self.act_fn(gate) * up)

    def _gate_and_up(self, expert: int, x: Tensor) -> tuple[Tensor, ...]:
        inward = self._product(self.inward, expert, x)
        return inward.chunk(2, 1) if self.up is None else (inward, self._product(self.up, expert, x))

    def _product(self, table: QuantTable, expert: int, x: Tensor) -> Tensor:
        height = table.shape[0] // self.num_experts
        return x @ table.matrix.dequantize(slice(expert * height, (expert + 1) * height)).to(x.dtype).T

    def _in_float(self, table: QuantTable) -> Tensor:
        return table.matrix.dequantize().unflatten(0, (self.num_experts, -1))


class ClampedExperts(QuantExperts):
    """gpt-oss's, which have biases and clamp their gates. transformers interleaves and transposes their matrices."""

    LIMIT = 7.0
    ALPHA = 1.702

    def __init__(self, gate: QuantTable, up: QuantTable, down: QuantTable, biases: list[Tensor]) -> None:
        """`biases` are those of the gate, of the up and of the down projection, with a row for each expert."""
        super().__init__(gate, down, len(biases[0]), torch.sigmoid, up)
        self.gate_up_proj_bias = nn.Parameter(torch.stack(biases[:2], 2).flatten(1))
        self.down_proj_bias = nn.Parameter(biases[2])

    @property
    def gate_up_proj(self) -> Tensor:
        return torch.stack(super().gate_up_proj.chunk(2, 1), 2).flatten(1, 2).mT

    @property
    def down_proj(self) -> Tensor:
        return super().down_proj.mT

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate, up = self._gate_and_up(expert, x)
        gate = (gate + self.gate_up_proj_bias[expert, ::2]).clamp(max=self.LIMIT)
        up = (up + self.gate_up_proj_bias[expert, 1::2]).clamp(-self.LIMIT, self.LIMIT)
        gated = gate * self.act_fn(self.ALPHA * gate) * (up + 1)
        return self._product(self.outward, expert, gated) + self.down_proj_bias[expert]
