"""Moved to kernels/cpu.py."""

from hf_quzo.quant.kernels.cpu import _library, lookup, variants

__all__ = ["_library", "lookup", "variants"]
