import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
from importlinter.cli import lint_imports
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import ROOT, run_python


def test_imports_keep_the_contracts_in_pyproject(monkeypatch):
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)  # which would disable every logger there is
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["server"]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    graph = grimp.build_graph("hf_quzo", include_external_packages=True, cache_dir=None)
    modules = {name.partition(".")[0] for name in graph.modules} - sys.stdlib_module_names
    homes = packages_distributions()
    for module in modules - {"hf_quzo", "triton"}:  # CUDA builds of torch bring Triton
        assert declared & set(map(canonicalize_name, homes[module])), module


def test_help_and_the_black_box_client_load_no_heavy_library(tmp_path):
    code = """
import contextlib, sys
from hf_quzo.cli import COMMANDS, main
for command in [*COMMANDS, "cbp pretrain", "cbp serve", "cbp tune", "cbp predict"]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
from hf_quzo.blackbox import BlackBoxClient, CBPTuner
print("loaded:", sorted({"torch", "transformers", "trl"} & sys.modules.keys()))
"""
    assert run_python("-c", code, cwd=tmp_path).endswith("loaded: []\n")
