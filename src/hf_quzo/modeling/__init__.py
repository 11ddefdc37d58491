"""All that knows a transformers model's insides: loading, blocks, attention, the head and adapters."""

from hf_quzo.modeling.convert import quantize
from hf_quzo.modeling.loading import load_model, load_tokenizer
from hf_quzo.modeling.merge import merge_adapter

__all__ = ["load_model", "load_tokenizer", "merge_adapter", "quantize"]
