"""Fine-tune quantized language models with forward passes only."""

import importlib
from typing import TYPE_CHECKING, Any

from hf_quzo._registration import register_with_transformers
from hf_quzo.errors import DivergenceError, QuZOError

if TYPE_CHECKING:
    from hf_quzo.estimators import Estimator
    from hf_quzo.quant import export_model, load_model, merge_adapter, quantize
    from hf_quzo.training import QuZOConfig, QuZOTrainer
    from hf_quzo.training.trl import QuZODPOConfig, QuZODPOTrainer, QuZOSFTConfig, QuZOSFTTrainer

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "Estimator",
    "QuZOConfig",
    "QuZODPOConfig",
    "QuZODPOTrainer",
    "QuZOError",
    "QuZOSFTConfig",
    "QuZOSFTTrainer",
    "QuZOTrainer",
    "export_model",
    "load_model",
    "merge_adapter",
    "quantize",
]
_HOMES = {
    "estimators": ("Estimator",),
    "quant": ("export_model", "load_model", "merge_adapter", "quantize"),
    "training": ("QuZOConfig", "QuZOTrainer"),
    "training.trl": ("QuZODPOConfig", "QuZODPOTrainer", "QuZOSFTConfig", "QuZOSFTTrainer"),
}


def __getattr__(name: str) -> Any:
    """torch and transformers take seconds to import, so each name is imported when it is first used."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


register_with_transformers()
