import io
import shutil

import pytest
import torch
from tiny import save_tiny

from hf_quzo import QuZOError, workflow
from hf_quzo.cli import main
from hf_quzo.workflow.decoding import Decoding


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    chats = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "ok"}] for n in range(20)]
    rows = [{"messages": chat} for chat in chats]
    workflow.train(save_tiny("llama", folder / "base"), rows, folder / "out", max_steps=3, quiet=True)
    return folder


@pytest.fixture
def said(monkeypatch, capsys):
    def run(model, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        assert main(["chat", "--model", str(model), "--max_new_tokens", "8", *map(str, flags)]) == 0
        return capsys.readouterr().out

    return run


def test_replies_are_greedy_until_sampling_is_asked_for_and_a_seed_repeats_them(folder, said):
    base = folder / "base"
    greedy = said(base)
    state = torch.get_rng_state()
    sampled = said(base, "--temperature", 1, "--seed", 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert sampled == said(base, "--top_p", 1, "--seed", 1)
    assert len({greedy, sampled, said(base, "--temperature", 1, "--seed", 2), said(base, "--system", "Be brief")}) == 4
    assert said(base, "--top_k", 1) == greedy


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.6, 0.3, 0.1]),
        ({"temperature": 0.5}, [36 / 46, 9 / 46, 1 / 46]),
        ({"top_p": 0.8}, [2 / 3, 1 / 3, 0]),
        ({"top_k": 2}, [2 / 3, 1 / 3, 0]),
        ({"min_p": 0.6}, [1, 0, 0]),
        ({"repetition_penalty": 3}, [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_as_the_settings_say(settings, expected):
    logits = torch.tensor([0.6, 0.3, 0.1]).log().repeat(4_000, 1)
    drawn = Decoding(**settings, seed=0).processors()(torch.zeros(4_000, 1, dtype=torch.long), logits).argmax(1)
    assert (drawn.bincount(minlength=3) / 4_000).tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"top_p": 1.5}, {"repetition_penalty": float("nan")}])
def test_a_setting_out_of_range_is_refused_by_name(settings):
    with pytest.raises(QuZOError, match=f"{next(iter(settings))} must be"):
        workflow.chat("any", **settings)


def test_the_untuned_reply_is_shown_beside_the_tuned_one(folder, said, tmp_path):
    expected = f"untuned: {said(folder / 'base')}tuned:   {said(folder / 'out')}"
    assert said(folder / "out", "--compare") == expected
    moved = shutil.copytree(folder / "out", tmp_path / "out")
    with pytest.raises(QuZOError, match="--compare MODEL"):
        workflow.chat(moved, compare=True)
    assert said(moved, "--compare", folder / "base") == expected
