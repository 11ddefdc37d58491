"""Runs the tutorials' code on a tiny model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hub import running_hub
from processes import ROOT, free_port, run_python
from tiny import save_tiny

from hf_quzo import load_model, load_tokenizer
from hf_quzo.cli import main
from hf_quzo.formats import export_gguf

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, base):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    text = re.sub(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?", base, text)
    text = re.sub(r"((?:max|local)_steps[ =])[36]0", r"\g<1>2", text).replace("8000", str(free_port()))
    return re.findall(r"```(bash|python)\n(.*?)```", re.sub(r"(budget[ =])100", r"\g<1>8", text), re.DOTALL)


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return save_tiny("llama", tmp_path / "base")


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("tutorial-csv.md", "out/answers.csv"),
        ("tutorial-chats.md", "out/orders/chat_template.jinja"),
        ("tutorial-gguf.md", "out/exported/Modelfile"),
        ("tutorial-trainer.md", "out/sft/model.safetensors"),
        ("tutorial-estimator.md", "out/sign-descent/checkpoint-2"),
        ("tutorial-cbp.md", "out/second/vector.json"),
    ],
)
def test_a_tutorial_runs(page, made, base, monkeypatch, request):
    export_gguf(load_model(base, "int4"), load_tokenizer(base), "made")
    Path("made/model.gguf").rename("SmolLM2-135M-Instruct-Q4_K_M.gguf")
    for language, code in blocks(page, base):
        if language == "python":
            exec(code, {})
        for program, *arguments in map(shlex.split, code.splitlines()) if language == "bash" else ():
            if program == "export":
                monkeypatch.setenv(*arguments[0].split("="))
            elif arguments[-1] == "&":
                server = subprocess.Popen(
                    [sys.executable, "-m", "hf_quzo.cli", *arguments[:-1]], stdout=subprocess.PIPE
                )
                request.addfinalizer(lambda server=server: (server.kill(), server.communicate()))
                assert server.stdout.readline().startswith(b"Serving")
            else:
                assert (program, main(arguments)) == ("quzo", 0)
    assert Path(made).exists()


def test_the_hub_tutorial_runs(base, tmp_path):
    with running_hub(tmp_path / "home") as hub:
        code = "\n".join(code for _, code in blocks("tutorial-lora-hub.md", base))
        run_python("-c", code, cwd=tmp_path, **hub.environment)
    assert "adapter_model.safetensors" in hub.repos["user/adapter"][-1]
    assert all((tmp_path / f"out/{name}/model.safetensors").exists() for name in ("float", "merged"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = Path(os.path.normpath(page.parent / target)) if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
