"""The quantized linear layer: codes and scales in buffers, and no float weight."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.quant import matmul
from hf_quzo.quant.grids import Grid
from hf_quzo.quant.layouts import Layout
from hf_quzo.quant.matrix import Factors
from hf_quzo.quant.views import read_only_view

# Stands in for `QuantLinear.product` while an estimator measures.
ProductOverride = Callable[[Tensor, Tensor | None], Tensor]


@contextlib.contextmanager
def skipping_padding(model: nn.Module, mask: Tensor | None) -> Iterator[None]:
    """Compute only where the (batch, tokens) `mask` is set, in inputs of that shape. Other outputs are the bias."""
    partial = mask is not None and mask.ndim == 2 and not mask.all()
    real = (mask.shape, mask.flatten().nonzero()[:, 0]) if partial and mask is not None else None
    previous = {layer: layer.real_tokens for layer in model.modules() if isinstance(layer, QuantLinear)}
    for layer in previous:
        vars(layer)["real_tokens"] = real
    try:
        yield
    finally:
        for layer, earlier in previous.items():
            vars(layer)["real_tokens"] = earlier


class QuantLinear(nn.Linear):
    """y = x·Wᵀ + b, where W is the codes plus, during training, a low-rank `pending_left @ pending_right`.

    It is an `nn.Linear` so that PEFT wraps it as one.
    """

    codes: Tensor
    anchor: Tensor
    scale: Tensor | None
    shift: Tensor | None
    pending_left: Tensor | None
    pending_right: Tensor | None

    def __init__(self, codes: Layout, bias: nn.Parameter | None, dtype: torch.dtype = torch.float32) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = codes.shape
        self.grid: Grid = codes.grid
        self.layout: Callable[..., Layout] = type(codes)
        self.int8_activations = False
        self.follows_device = False  # whether that is chosen anew for each device
        self.real_tokens: tuple[torch.Size, Tensor] | None = None  # see `skipping_padding`
        self._tuned = False
        self.rounded_update: tuple[Tensor, Tensor] | None = None  # the factors, if rounding them in is all that changed
        self.override: ProductOverride | None = None
        self.register_buffer("codes", codes.data)
        self.register_buffer("scale", codes.scale)
        self.register_buffer("shift", codes.shift)
        if codes.scale is None:  # something must follow `model.to(dtype)`
            self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)
        self.register_buffer("pending_left", None)
        self.register_buffer("pending_right", None)
        self.register_parameter("bias", bias)
        self._is_hf_initialized = True

    @property
    def matrix(self) -> Layout:
        buffers = self._buffers  # as attributes they take a microsecond each, and writing a token reads a thousand
        shape = (self.out_features, self.in_features)
        return self.layout(self.grid, shape, buffers["codes"], buffers["scale"], buffers["shift"])

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return read_only_view(self.matrix, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the float layer that it stands for."""
        return (self.anchor if self.scale is None else self.scale).dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError("A quantized layer has no float weight to replace. Change it before quantizing.")
        super().__setattr__(name, value)

    @property
    def tuned(self) -> bool:
        """Whether the codes differ from those of the checkpoint that the model is named after. Set it on any change."""
        return self._tuned

    @tuned.setter
    def tuned(self, value: bool) -> None:
        self._tuned = value
        self.rounded_update = None

    @property
    def rounds_activations(self) -> bool:
        return self.int8_activations and self.matrix.takes_int8_activations

    def choose_activations(self) -> None:
        """int8 where an integer kernel beats float arithmetic, unless the user has chosen."""
        if self.follows_device and not self.codes.is_meta:
            with torch.autocast(self.codes.device.type, enabled=False):
                self.int8_activations = self.matrix.takes_int8_activations and self.matrix.kernel is not None

    def _apply(self, *args: Any, **kwargs: Any) -> "QuantLinear":
        super()._apply(*args, **kwargs)
        self.choose_activations()
        return self

    @contextlib.contextmanager
    def overridden(self, product: ProductOverride) -> Iterator[None]:
        previous = self.override
        self.override = product
        try:
            yield
        finally:
            self.override = previous

    def product(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """x·Wᵀ for a matrix x. With `rows`, the other rows of the result are not meaningful."""
        matrix = self.matrix
        return matrix.multiply(x, rows, self.int8_activations and matrix.takes_int8_activations, self.pending)

    @property
    def pending(self) -> Factors | None:
        left = self._buffers["pending_left"]
        right = self._buffers["pending_right"]
        return None if left is None or right is None else (left, right)

    def add_pending(self, x: Tensor, y: Tensor) -> Tensor:
        return matmul.add_low_rank(x, y, self.pending)

    def dequantize(self) -> Tensor:
        """W in fp32, pending updates included."""
        weight = self.matrix.dequantize()
        if self.pending_left is None or self.pending_right is None:
            return weight
        return weight.addmm_(self.pending_left.float(), self.pending_right.float())

    def forward(self, input: Tensor) -> Tensor:
        x = input.reshape(-1, self.in_features)
        real = self.real_tokens
        rows = real[1].to(x.device) if real is not None and input.shape[:-1] == real[0] else None
        device = x.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext():
            if x.requires_grad and torch.is_grad_enabled():
                y = _FrozenProduct.apply(x, self, rows)
            else:
                y = (self.override or self.product)(x, rows)
        if self.bias is not None:
            y = y + self.bias if torch.is_grad_enabled() else y.add_(self.bias)
        return y.to(input.dtype).view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={self.grid.name}, int8_activations={self.rounds_activations}"


class _FrozenProduct(torch.autograd.Function):
    """Lets a gradient pass through a layer without keeping a float weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantLinear, rows: Tensor | None) -> Tensor:
        ctx.layer = layer
        ctx.rows = rows
        return layer.product(x, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        layer = ctx.layer
        rows = ctx.rows
        if gradient.is_cpu:  # to ask a GPU would be to wait for it
            used = gradient.any(1).nonzero()[:, 0]  # often few: those of the loss tokens
            rows = used if rows is None else used[torch.isin(used, rows)]
        is_whole = rows is None or len(rows) == len(gradient)
        wanted = gradient if is_whole else gradient[rows]
        result = matmul.transposed_product(wanted, layer.matrix, layer.rounds_activations, layer.pending)
        if not is_whole:
            result = result.new_zeros(len(gradient), result.shape[1]).index_copy_(0, rows, result)
        return result, None, None


def quantized_layers(model: nn.Module) -> dict[str, QuantLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
