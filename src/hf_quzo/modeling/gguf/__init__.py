"""A GGUF file as a transformers model whose layers hold the file's own blocks, and back."""

from hf_quzo.modeling.gguf.source import GGUFSource, gguf_source

__all__ = ["GGUFSource", "gguf_source"]
