"""Installs outside the checkout. Dependencies come from this environment, so only the build needs the network."""

import json
import shutil
import subprocess

import pytest
from processes import ROOT, run_python
from tiny import save_tiny

MAIN_JOB = """
import sys, hf_quzo
from importlib.metadata import entry_points
assert hf_quzo.__file__.startswith(sys.argv[1]), hf_quzo.__file__
main = entry_points(group="console_scripts")["quzo"].load()
assert main(["train", "--model", "base", "--data", sys.argv[2], "--output_dir", "out", "--max_steps", "2"]) == 0
from hf_quzo.quant.kernels import cpu as cpu_kernel
print("kernel built:", cpu_kernel._library() is not None)
"""


@pytest.fixture
def source(tmp_path):
    shutil.copytree(
        ROOT / "src", tmp_path / "source/src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def install_and_train(requirement, folder, **environment):
    site = folder / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=folder, **environment)
    save_tiny("llama", folder / "base")
    output = run_python("-c", MAIN_JOB, site, ROOT / "examples/data/tickets.csv", cwd=folder, PYTHONPATH=str(site))
    assert json.loads((folder / "out/results.json").read_text())["steps"] == 2
    return output


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a compiler")
def test_a_wheel_built_from_the_sdist_has_the_kernel_and_runs_the_main_job(source, tmp_path):
    run_python("-m", "build", cwd=source)
    assert install_and_train(next(source.glob("dist/*.whl")), tmp_path).endswith("kernel built: True\n")


def test_a_git_url_installs_without_a_compiler_and_runs_the_main_job(source, tmp_path):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    assert install_and_train(f"git+{source.as_uri()}", tmp_path, CC="false").endswith("kernel built: False\n")
