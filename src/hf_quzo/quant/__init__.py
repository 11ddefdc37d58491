"""Integer weights: layouts, rounding, kernels and the layer. Nothing here knows transformers."""

from hf_quzo.quant.linear import QuantLinear, quantized_layers

__all__ = ["QuantLinear", "quantized_layers"]
