"""Keeps the import paths of earlier releases working. Nothing is imported until an old name is used."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# An old module, and the modules that now hold its names.
_MOVED = {
    "scoring": "modeling.log_probs",
    "quant.structure": "modeling.structure",
    "quant.loading": "modeling.loading",
    "quant.plugin": "modeling.plugin",
    "quant.format": "modeling.quantization_record",
    "quant.convert": "modeling.convert",
    "quant.adapters": "modeling.adapters",
    "quant.merge": "modeling.merge quant.layouts.base",
    "quant.files": "modeling.weight_files",
    "quant.layers": "modeling.layers",
    "quant.export": "formats.float_model",
    "quant.codes": "quant.layouts.quanto quant.grids",
    "quant.update": "quant.layouts.base quant.layouts.quanto",
    "estimators.probe.estimates": "estimators.probe.update",
    "estimators.probe.observation": "estimators.probe.measure",
    "estimators.probe.plan": "estimators.probe.token_choice",
    "estimators.probe.regimes": "estimators.probe.config",
    "estimators.probe.layers": "estimators.probe.tuned_layers modeling.blocks",
    "estimators.probe.blocks": "estimators.probe.passes modeling.blocks",
    "tasks.storage": "tasks.task_file",
    "tasks.files.formats": "tasks.files.dispatch",
    "workflow.training": "workflow.run_train",
    "workflow.prediction": "workflow.run_predict",
    "workflow.evaluation": "workflow.run_eval",
    "workflow.exporting": "workflow.run_export",
    "workflow.estimation": "workflow.run_estimate",
    "workflow.tuning": "workflow.stages",
    "workflow.scoring": "workflow.held_out",
    "workflow.models": "workflow.opening",
    "cli.options": "cli.flags",
}
# Names that a module which still exists has lost, as "module name" where they are now.
_RENAMED = {
    "quant": {name: f"modeling {name}" for name in ("load_model", "merge_adapter", "quantize")}
    | {"export_model": "formats export_model"},
    "estimators.targets": {"GatheredTarget": "estimators.targets PendingTarget"},
    "workflow.memory": {"foreseen_peak": "workflow.memory predicted_peak"},
}


def keep_released_paths(name: str) -> None:
    """Called at the end of a package that has lost modules, or of a module that has lost names."""
    module, prefix = sys.modules[name], name.removeprefix("hf_quzo").lstrip(".")
    for old, homes in _MOVED.items():
        if old.rpartition(".")[0] == prefix:
            stand_in = sys.modules[f"hf_quzo.{old}"] = ModuleType(f"hf_quzo.{old}")
            vars(stand_in)["__getattr__"] = partial(_find_moved, homes.split())
            setattr(module, old.rpartition(".")[2], stand_in)
    if prefix in _RENAMED:
        vars(module)["__getattr__"] = partial(_find_renamed, _RENAMED[prefix])


def _find_moved(homes: list[str], name: str) -> Any:
    for home in homes if not name.startswith("__") else ():
        if hasattr(module := importlib.import_module(f"hf_quzo.{home}"), name):
            return getattr(module, name)
    raise AttributeError(name)


def _find_renamed(places: dict[str, str], name: str) -> Any:
    home, _, new_name = places.get(name, "").partition(" ")
    return _find_moved(home.split(), new_name or name)
