"""Writing models for other tools."""

from hf_quzo.formats.compressed_tensors import export_compressed_tensors
from hf_quzo.formats.float_model import export_model
from hf_quzo.formats.gguf_adapter import export_gguf_adapter
from hf_quzo.formats.gguf_model import export_gguf

__all__ = ["export_compressed_tensors", "export_gguf", "export_gguf_adapter", "export_model"]
