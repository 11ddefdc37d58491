import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import ROOT, run_python

PACKAGE = ROOT / "src/hf_quzo"
BELOW = {
    "quant": set(),
    "modeling": {"quant"},
    "formats": {"quant", "modeling"},
    "estimators": {"quant", "modeling"},
    "tasks": {"modeling"},
    "training": {"quant", "modeling", "estimators", "tasks"},
    "workflow": {"quant", "modeling", "formats", "estimators", "tasks", "training"},
    "blackbox": {"quant", "modeling", "estimators", "tasks", "training", "workflow"},
    "cli": {"tasks", "training", "workflow", "blackbox"},
}


def imports(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("part", BELOW)
def test_imports_run_one_way(part):
    names = list(imports(part))
    used = {found[1] for name in names if (found := re.match(r"hf_quzo\.(\w+)", name))}
    assert (
        used - {part, "errors", "_lazy", "storage", "repositories", "gguf_file", "sharing", "digests", "card_file"}
        <= BELOW[part]
    )
    assert part == "quant" or not any(name.startswith("optimum") for name in names)
    assert part != "quant" or not any(name.startswith("transformers") for name in names)


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["server"]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    modules = {name.partition(".")[0] for part in ("*", *BELOW) for name in imports(part)} - sys.stdlib_module_names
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
