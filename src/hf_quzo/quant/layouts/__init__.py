"""The ways in which a weight matrix is stored. A new one implements `Layout`, and nothing else need know of it."""

from hf_quzo.quant.layouts.base import Layout, RoundingStats

__all__ = ["Layout", "RoundingStats"]
