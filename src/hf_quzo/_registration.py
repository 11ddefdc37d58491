"""Registers our format with transformers, so that after `import hf_quzo` a plain `from_pretrained` opens our models.

transformers has no entry point for quantizers, and importing it takes seconds that `quzo --help` and the black-box
client must not pay. So if it is not loaded yet, a finder waits for it, and leaves as soon as it has come.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from types import ModuleType
from typing import Any

# Every `from_pretrained` lives here, and by the end of this module the quantizer registry exists.
TRIGGER = "transformers.modeling_utils"
PACKAGE = "hf_quzo.modeling"


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        if name != TRIGGER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            execute(module)
            importlib.import_module(PACKAGE)

        spec.loader.exec_module = execute_then_register
        return spec


def register_with_transformers() -> None:
    if TRIGGER in sys.modules:
        importlib.import_module(PACKAGE)
    else:
        sys.meta_path.insert(0, _AfterImport())
