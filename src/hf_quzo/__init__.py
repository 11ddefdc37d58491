"""Fine-tune quantized language models with forward passes only."""

import lazy_loader

from hf_quzo._registration import register_with_transformers

__version__ = "0.1.0"
# torch and transformers take seconds to import, so each name of __init__.pyi is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_with_transformers()
