"""CBP-Tuning: customise a provider's model through an API, with one small vector for each task.

The user's side needs neither torch nor the server extra, so each name in `__init__.pyi` is imported when first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
