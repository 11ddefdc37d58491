"""Imports torch and transformers when a command first needs them."""

import gc
import sys
from importlib import import_module


def import_ahead(*modules: str) -> None:
    """They make a million objects that last. The garbage collector would spend seconds going over them again."""
    if "torch" in sys.modules or not gc.isenabled():  # the process is already at work, and its garbage is its own
        return
    gc.disable()
    try:
        for name in modules:
            import_module(name)
        gc.freeze()
    finally:
        gc.enable()
