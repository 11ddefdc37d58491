"""Writing models for other tools."""

from hf_quzo.formats.float_model import export_model

__all__ = ["export_model"]
