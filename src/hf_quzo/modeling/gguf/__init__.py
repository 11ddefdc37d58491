"""A GGUF file as a transformers model whose layers hold the file's own blocks, and back."""

from hf_quzo.modeling.gguf.architectures import read_config
from hf_quzo.modeling.gguf.tensors import load_gguf, restore_gguf, save_gguf
from hf_quzo.modeling.gguf.vocabulary import read_tokenizer

__all__ = ["load_gguf", "read_config", "read_tokenizer", "restore_gguf", "save_gguf"]
