"""Runs the tutorials' code on a tiny model."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hub import running_hub
from processes import ROOT, free_port, run_python
from runs import same
from tiny import save_tiny

from hf_quzo import load_model
from hf_quzo.cli import main
from hf_quzo.tasks import read_table

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.fixture
def follow(base, monkeypatch, request, capsys):
    """Runs a page's code, and returns what that printed."""

    def run(page):
        for language, code in blocks(page, base):
            if language == "python":
                exec(code, {})
            for program, *arguments in map(shlex.split, code.splitlines()) if language == "bash" else ():
                if program == "export":
                    monkeypatch.setenv(*arguments[0].split("="))
                elif arguments[-1] == "&":
                    command = [sys.executable, "-m", "hf_quzo.cli", *arguments[:-1]]
                    server = subprocess.Popen(command, stdout=subprocess.PIPE)
                    request.addfinalizer(lambda server=server: (server.kill(), server.communicate()))
                    assert server.stdout.readline().startswith(b"Serving")
                else:
                    assert (program, main(arguments)) == ("quzo", 0)
        return capsys.readouterr().out

    return run


def check_answers(path):
    asked = read_table("examples/data/new_tickets.csv")
    teams = {row["team"] for row in read_table("examples/data/tickets.csv").rows}
    answered = read_table(path)
    assert answered.columns == [*asked.columns, "prediction", "confidence"]
    for question, answer in zip(asked.rows, answered.rows, strict=True):
        assert question.items() <= answer.items()
        assert answer["prediction"] in teams
        assert 1 / len(teams) <= float(answer["confidence"]) <= 1


def test_the_csv_tutorial(follow):
    printed = follow("tutorial-csv.md")
    check_answers("out/answers.csv")
    for start in ("Template ", "Memory    about", "Time      about", "Tuning (helped|did not help)", r"\w+ 0\.\d+$"):
        assert re.search(f"^{start}", printed, re.MULTILINE), start
    assert Path("out/tickets/report.png").read_bytes().startswith(b"\x89PNG")


def test_the_chats_tutorial_and_the_documented_keys_of_its_results(follow):
    printed = follow("tutorial-chats.md")
    shown = re.search(r"```text\n(.*?)```", (ROOT / "docs/tutorial-chats.md").read_text(), re.DOTALL)[1]
    assert re.search("⟦.*?}}", shown)[0] in printed
    assert Path("out/orders/chat_template.jinja").read_text() == Path("examples/chatml_tools.jinja").read_text()
    table = (ROOT / "docs/formats.md").read_text().partition("| key of `results.json`")[2].partition("\n\n")[0]
    rows = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]] for line in table.splitlines()[2:]]
    results = json.loads(Path("out/orders/results.json").read_text())
    assert {key for keys, _ in rows for key in keys} == results.keys()
    for keys, inner in rows:
        if keys in (["data"], ["ordinary"], ["general_loss"]):
            assert set(inner) == results[keys[0]].keys()


def test_the_trainer_tutorial(follow, base):
    printed = follow("tutorial-trainer.md")
    assert "eval_loss" in printed
    assert not same(load_model("out/sft"), load_model(base))


def test_the_estimator_tutorial(follow, base):
    follow("tutorial-estimator.md")
    manifest = json.loads(Path("out/sign-descent/checkpoint-2/quzo_checkpoint.json").read_text())
    assert manifest["settings"]["estimator"] == "signdescent"
    assert not same(load_model("out/sign-descent/checkpoint-2"), load_model(base))


def test_the_black_box_tutorial(follow):
    follow("tutorial-cbp.md")
    check_answers("out/answers.csv")
    sent = Path("out/vector/audit.jsonl").read_text()
    assert json.loads(sent.splitlines()[-1]).keys() >= {"format_version", "time", "url", "body"}
    assert not any(row["message"] in sent for row in read_table("examples/data/tickets.csv").rows)
    assert json.loads(Path("out/second/vector.json").read_text())["vector"]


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
