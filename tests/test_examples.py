"""Each example learns something, on a tiny model."""

import random
import re
import runpy
import shutil
import sys

import pytest
import torch
from hub import running_hub
from processes import ROOT, run_python
from tiny import save_tiny, tiny_model, tiny_tokenizer


def scores(output):
    return tuple(map(float, re.search(r"held-out .*: ([\d.]+) -> ([\d.]+)", output).groups()))


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Gives the script's names, and its scores before and after. `tickets` stand in for the example's own."""

    def run(script, steps, tickets=None, base=None):
        base = base or save_tiny("llama", tmp_path / "base")
        examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
        if tickets:
            (examples / "data/tickets.csv").write_text("\n".join(["message,team", *tickets]))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, base, str(steps)])
        names = runpy.run_path(str(examples / f"{script}.py"))
        return names, *scores(capsys.readouterr().out)

    return run


def two_teams():
    """Messages that a random model can tell apart, each team's by its own letters."""
    draw = random.Random(0)
    letters = {"a": "abc", "z": "xyz"}
    return [f"{''.join(draw.choices(letters[team], k=12))},{team}" for team in "az" * 150]


@pytest.mark.parametrize(
    ("script", "estimator"), [("trainer", "probe"), ("lora", "probe"), ("custom_estimator", "onesided")]
)
def test_an_example_lowers_its_loss(script, estimator, run_example):
    names, before, after = run_example(script, 12)
    assert names["trainer"].estimator.name == estimator
    assert after < before


def test_the_metric_example_raises_f1(run_example):
    names, before, after = run_example("custom_metric", 60, two_teams())
    assert names["trainer"].estimator.name == "qrge2"
    assert after > before + 0.1


def save_model_that_replies(replies, folder):
    """It answers any prompt with one of them, and each is one token."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(replies)
    model = tiny_model(vocab_size=len(tokenizer))
    endings = torch.tensor([tokenizer.encode(f"assistant: {reply}</s>") for reply in replies])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    generator = torch.Generator().manual_seed(0)
    for _ in range(60):
        ids = torch.cat([torch.randint(4, 100, (len(replies), 60), generator=generator), endings], 1)
        labels = ids.clone()
        labels[:, :-2] = -100
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_reward_example_raises_its_reward(run_example, tmp_path):
    base = save_model_that_replies(["No idea."] * 3 + ['{"team": "a"}'], tmp_path / "base")
    names, before, after = run_example("reward", 20, two_teams(), base)
    assert before == 0
    assert after >= 1
    replies = [[{"content": text}] for text in ('{"team": "billing"}', '{"team": "sales"}', '{"team', "billing")]
    assert names["is_json"](replies) == [1, 1, 0.3, 0]
    assert names["right_team"](replies, ["billing"] * 4) == [1, 0, 0, 0]


def test_the_push_example_pushes(tmp_path):
    with running_hub(tmp_path / "home") as hub:
        base = save_tiny("llama", tmp_path / "base")
        before, after = scores(run_python(ROOT / "examples/sft_push.py", base, 4, cwd=tmp_path, **hub.environment))
    assert after < before
    assert {"model.safetensors", "README.md", "tokenizer.json"} <= hub.repos["user/quzo-tickets"][-1].keys()
