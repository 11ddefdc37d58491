"""Registers our format with transformers without importing it, so that `import hf_quzo` and `quzo --help` are quick."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# Every `from_pretrained` lives here, and by the end of this module the quantizer registry exists.
TRIGGER = "transformers.modeling_utils"
PLUGIN = "hf_quzo.quant.plugin"


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name != TRIGGER or (spec := importlib.machinery.PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            execute(module)
            if "hf_quzo.quant" not in sys.modules:  # otherwise it is being imported now, and registers itself
                importlib.import_module(PLUGIN)

        loader.exec_module = execute_then_register
        return spec


def register_with_transformers() -> None:
    if TRIGGER in sys.modules:
        importlib.import_module(PLUGIN)
    else:
        sys.meta_path.insert(0, _AfterImport())
