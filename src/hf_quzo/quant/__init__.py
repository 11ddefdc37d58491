"""Integer weights: rounding, codes, kernels, loading, merging and export. The only code that knows quanto's insides."""

from hf_quzo.quant.convert import quantize
from hf_quzo.quant.export import export_model
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.quant.loading import load_model
from hf_quzo.quant.merge import merge_adapter

__all__ = ["QuantLinear", "export_model", "load_model", "merge_adapter", "quantize", "quantized_layers"]
