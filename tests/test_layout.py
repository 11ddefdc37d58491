import ast
import re

import pytest
from processes import ROOT, run_python

PACKAGE = ROOT / "src/hf_quzo"
BELOW = {
    "quant": set(),
    "scoring": {"quant"},
    "estimators": {"quant", "scoring"},
    "tasks": {"scoring"},
    "training": {"quant", "scoring", "estimators"},
    "workflow": {"quant", "scoring", "estimators", "tasks", "training"},
    "blackbox": {"quant", "scoring", "estimators", "tasks", "training", "workflow"},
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
    assert used - {part, "errors", "_lazy", "storage", "repositories"} <= BELOW[part]
    assert part == "quant" or not any(name.startswith("optimum") for name in names)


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
