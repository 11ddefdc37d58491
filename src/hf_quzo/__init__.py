"""Fine-tune quantized language models with forward passes only."""

from typing import TYPE_CHECKING

from hf_quzo._lazy import lazy_getattr
from hf_quzo._registration import register_with_transformers
from hf_quzo.errors import DivergenceError, QuZOError

if TYPE_CHECKING:
    from hf_quzo.estimators import Estimator, ProbeConfig
    from hf_quzo.formats import export_model
    from hf_quzo.modeling import load_model, load_tokenizer, merge_adapter, quantize
    from hf_quzo.training import QuZOConfig, QuZOTrainer
    from hf_quzo.training.seq2seq import QuZOSeq2SeqConfig, QuZOSeq2SeqTrainer
    from hf_quzo.training.trl import QuZODPOConfig, QuZODPOTrainer, QuZOSFTConfig, QuZOSFTTrainer
    from hf_quzo.workflow import Predictor

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "Estimator",
    "Predictor",
    "ProbeConfig",
    "QuZOConfig",
    "QuZODPOConfig",
    "QuZODPOTrainer",
    "QuZOError",
    "QuZOSFTConfig",
    "QuZOSFTTrainer",
    "QuZOSeq2SeqConfig",
    "QuZOSeq2SeqTrainer",
    "QuZOTrainer",
    "export_model",
    "load_model",
    "load_tokenizer",
    "merge_adapter",
    "quantize",
]
_HOMES = {
    "estimators": ("Estimator", "ProbeConfig"),
    "formats": ("export_model",),
    "modeling": ("load_model", "load_tokenizer", "merge_adapter", "quantize"),
    "training": ("QuZOConfig", "QuZOTrainer"),
    "workflow": ("Predictor",),
    "training.seq2seq": ("QuZOSeq2SeqConfig", "QuZOSeq2SeqTrainer"),
    "training.trl": ("QuZODPOConfig", "QuZODPOTrainer", "QuZOSFTConfig", "QuZOSFTTrainer"),
}
__getattr__ = lazy_getattr(__name__, _HOMES)  # torch and transformers take seconds to import


def __dir__() -> list[str]:
    return __all__


register_with_transformers()
