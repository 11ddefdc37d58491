import re
import runpy
import sys

import pytest
from hub import running_hub
from processes import ROOT, run_python
from tiny import save_tiny

from hf_quzo.quant import quantized_layers


def losses(output):
    return tuple(map(float, re.search(r"held-out .*: ([\d.]+) -> ([\d.]+)", output).groups()))


@pytest.mark.parametrize("script", ["trainer", "lora", "custom_estimator", "custom_metric"])
def test_an_example_runs_on_a_tiny_model(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, save_tiny("llama", tmp_path / "base"), "12"])
    trainer = runpy.run_path(str(ROOT / f"examples/{script}.py"))["trainer"]
    before, after = losses(capsys.readouterr().out)
    assert trainer.estimator.name == {"custom_estimator": "onesided", "custom_metric": "qrge2"}.get(script, "probe")
    if script == "custom_metric":  # a random model has no F1 to speak of
        assert any(layer.tuned for layer in quantized_layers(trainer.model).values())
    else:
        assert after < before


def test_the_reward_example_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["reward", save_tiny("llama", tmp_path / "base"), "1"])
    example = runpy.run_path(str(ROOT / "examples/reward.py"))
    assert losses(capsys.readouterr().out) == (0, 0)  # a random model writes no JSON
    replies = [[{"content": text}] for text in ('{"team": "billing"}', '{"team": 3}', "billing")]
    assert example["right_team"](replies, ["billing"] * 3) == [1, 0, 0]


def test_the_push_example_pushes(tmp_path):
    with running_hub(tmp_path / "home") as hub:
        base = save_tiny("llama", tmp_path / "base")
        before, after = losses(run_python(ROOT / "examples/sft_push.py", base, 4, cwd=tmp_path, **hub.environment))
    assert after < before
    assert {"model.safetensors", "README.md", "tokenizer.json"} <= hub.repos["user/quzo-tickets"][-1].keys()
