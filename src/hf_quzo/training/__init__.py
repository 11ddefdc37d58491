"""`QuZOTrainer` and its config. The TRL drop-ins are in `hf_quzo.training.trl`."""

from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.trainer import QuZOTrainer

__all__ = ["QuZOConfig", "QuZOTrainer"]
