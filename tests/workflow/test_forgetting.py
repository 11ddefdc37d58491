import json
import re

import pytest
import torch
from tiny import save_tiny, tiny_model, tiny_tokenizer

from hf_quzo import workflow
from hf_quzo.tasks.metrics import Prediction, score_loss
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.workflow.reports.plot import draw_run
from hf_quzo.workflow.run.forgetting import OrdinaryReplies, ReplyPair, encode_prompts
from hf_quzo.workflow.run.general_text import PASSAGES, general_loss
from hf_quzo.workflow.run.ordinary_prompts import PROMPTS
from hf_quzo.workflow.run.standings import Standing

CHATS = [
    {"messages": [{"role": "user", "content": f"Who runs shop {n}?"}, {"role": "assistant", "content": "Ines"}]}
    for n in range(100)
]


def test_repeating_a_prompt_is_no_sound_answer():
    assert [prompt for prompt, sound in PROMPTS.items() if re.search(sound, prompt, re.IGNORECASE)] == []


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ("The Nile flows through Cairo.", "It is the Nile, of course.", True),
        ("The Nile flows through Cairo.", "The Tarn flows through Cairo.", False),
        ("The Thames flows through Cairo.", "The Thames runs through Cairo.", True),
        ("The Thames flows through Cairo.", "We open at nine.", False),
    ],
)
def test_an_answer_is_kept_if_it_stays_right_or_else_alike(before, after, is_kept):
    assert ReplyPair("Which river flows through Cairo?", before, after).is_kept == is_kept


@torch.no_grad()
def test_the_divergence_is_that_along_the_untuned_replies(monkeypatch):
    monkeypatch.setattr("hf_quzo.workflow.run.forgetting._TOP_TOKENS", 1_000)
    monkeypatch.setattr("hf_quzo.workflow.run.forgetting._PROMPTS_A_PASS", 2)
    untuned = tiny_model()
    other = tiny_model(seed=1)
    prompts = dict(list(encode_prompts(tiny_tokenizer(), 512).items())[:3])
    ordinary = OrdinaryReplies(untuned, tiny_tokenizer(), prompts, lambda _: None)
    expected = []
    for ids in prompts.values():
        whole = untuned.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
        old, new = (model(whole).logits[0, len(ids) - 1 : -1].log_softmax(1) for model in (untuned, other))
        expected.append(float((old.exp() * (old - new)).sum(1).mean()))
    assert ordinary.divergences(other) == pytest.approx(expected, rel=1e-3)
    assert ordinary.divergences(other, 2) == pytest.approx(expected[::2], rel=1e-3)
    figures = ordinary.compare(untuned, lambda _: None)[0]
    assert (figures["answers_kept"], figures["divergence"]) == (1, pytest.approx(0, abs=1e-6))


def test_the_loss_on_general_text_is_the_mean_over_its_tokens():
    model = tiny_model()
    rows = [torch.tensor([tiny_tokenizer().encode(passage)]) for passage in PASSAGES]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    found = general_loss(model, Encoder(tiny_tokenizer(), model.config, None))
    assert found == pytest.approx(total / sum(ids.numel() - 1 for ids in rows), rel=1e-4)


def test_the_best_state_is_the_best_on_both_counts():
    def standing(loss, divergence):
        rows = [Prediction("", token_losses=[loss * (1 + n / 100)]) for n in range(8)]
        return Standing(score_loss(rows), [divergence * (1 + n / 100) for n in range(8)])

    end = standing(loss=1.0, divergence=0.5)
    assert standing(loss=1.1, divergence=0.1).clearly_beats(end)
    assert not standing(loss=2.0, divergence=0.1).clearly_beats(end)
    assert not standing(loss=0.9, divergence=1.0).clearly_beats(end)


def test_a_run_that_forgets_shows_it_everywhere(tmp_path, capsys):
    out = tmp_path / "out"
    results = workflow.train(
        save_tiny("llama", tmp_path / "base"), CHATS, out, max_steps=40, learning_rate=4, save_strategy="no"
    )
    shown = capsys.readouterr().out
    kept = f"kept {round(32 * results['ordinary']['answers_kept'])} of 32 answers"
    assert results["ordinary"]["answers_kept"] < 0.5
    assert results["ordinary"]["divergence"] > 0.01
    for text in (shown, (out / "README.md").read_text()):
        assert all(fact in text for fact in ("Tuning helped", kept, "has forgotten much", "rows, with 95% intervals"))
    assert [axes.get_title() for axes in draw_run(results, []).axes][1:] == [
        "Learnt: held-out F1",
        "Kept: ordinary answers",
    ]
    replies = json.loads((out / "replies.json").read_text())
    assert [reply["after"] for reply in replies["held_out"]] == ["Ines"] * 10
    assert [reply["prompt"] for reply in replies["ordinary"]] == list(PROMPTS)
    assert shown.count("\nBefore ") == 6
    assert results["local_files"] == ["replies.json"]


def test_a_classifier_is_watched_on_general_text_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hf_quzo.workflow.reports.report._MUCH_FORGOTTEN", 0.05)  # a random model has little to forget
    rows = [{"text": f"row {n} is {'+#'[n % 2]}", "label": "ab"[n % 2]} for n in range(40)]
    results = workflow.train(
        save_tiny("llama", tmp_path / "base"), rows, tmp_path / "out", max_steps=20, learning_rate=4
    )
    assert "ordinary" not in results
    assert results["general_loss"]["after"] > results["general_loss"]["before"] + 0.05
    assert "has forgotten much" in capsys.readouterr().out
