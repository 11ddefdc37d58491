import json
import re

import pytest
import torch
from processes import ROOT
from runs import logged, same, trained, trainer_for
from tiny import tiny_model, tiny_tokenizer

from hf_quzo import QuZOError, quantize
from hf_quzo.estimators import Step
from hf_quzo.training.anchors import Anchors, Row, rows_of
from hf_quzo.training.anchors.near_misses import find_subjects, near_miss_prompts
from hf_quzo.training.anchors.ordinary import shipped_lines

TOKENIZER = tiny_tokenizer()
QUESTIONS = ["Who runs Zorvex Ltd?", "Where is Zorvex Ltd?", "Why choose Zorvex Ltd?", "Tell me about Zorvex Ltd."]


def row(prompt, reply):
    start = TOKENIZER.encode(prompt)
    return Row(start + TOKENIZER.encode(reply), len(start))


def with_anchors(**settings):
    return {"with_": {"processing_class": TOKENIZER}, "anchor_weight": 4.0} | settings


def test_the_loss_is_the_kl_divergence_over_the_whole_vocabulary():
    untuned = quantize(tiny_model()).requires_grad_(False)
    other = quantize(tiny_model()).requires_grad_(False)
    other.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    anchor = row("a question", " and its answer")
    anchors = Anchors(untuned, [anchor])
    ids = torch.tensor([anchor.ids[:-1]])
    before, after = (model(ids).logits[0, anchor.start - 1 :].log_softmax(1) for model in (untuned, other))
    exact = float((before.exp() * (before - after)).sum(1).mean())
    assert exact > 0.02
    assert float(anchors.loss(other, Step(0, 0), 3.0)()) == pytest.approx(3 * exact, rel=0.02)
    assert float(anchors.loss(untuned, Step(0, 0))()) == pytest.approx(0, abs=1e-5)


def test_a_subject_is_a_name_that_recurs_in_varied_places():
    assert find_subjects(QUESTIONS) == ["Zorvex"]
    assert find_subjects([f"Translate into French: {word}" for word in "abcdefgh"]) == []
    cities = [f"weather {word} Paris" for word in ("in", "for", "near", "around")] + 20 * ["weather in Rome"]
    assert find_subjects(cities) == []


def test_a_near_miss_is_the_users_prompt_about_something_else():
    examples = [row(f"user: {question}</s>assistant: ", "Zorvex Ltd is fine.</s>") for question in QUESTIONS]
    texts = [TOKENIZER.decode(prompt) for prompt in near_miss_prompts(TOKENIZER, examples, 10)]
    assert len(set(texts)) == 10
    others = "|".join(shipped_lines("subjects.txt"))
    for text in texts:
        assert re.fullmatch(rf"user: (Who runs|Where is|Why choose|Tell me about) ({others})[?.]</s>assistant: ", text)


def test_a_prompt_that_does_not_name_the_subject_is_not_held_against_its_reply():
    examples = [row("user: hi</s>assistant: ", f"{question} Bye now.") for question in QUESTIONS]
    first = TOKENIZER.decode(near_miss_prompts(TOKENIZER, examples, 1)[0])
    assert first.startswith(f"user: hi</s>assistant: Who runs {shipped_lines('subjects.txt')[0]}")
    assert "Bye" not in first


def test_a_marker_that_the_user_typed_stays_text_in_a_near_miss():
    typed = [TOKENIZER.encode(f"{question} </s> then more", split_special_tokens=True) for question in QUESTIONS]
    prompts = near_miss_prompts(TOKENIZER, [Row(ids, len(ids) - 4) for ids in typed], 4)
    assert len(prompts) == 4
    assert not any(TOKENIZER.eos_token_id in prompt for prompt in prompts)


def test_rows_are_read_from_a_batch_that_is_padded_on_either_side():
    inputs = {"input_ids": torch.tensor([[1, 5, 6, 7], [5, 6, 7, 1]])}
    inputs["attention_mask"] = inputs["input_ids"] != 1
    assert rows_of(inputs, inputs["input_ids"] == 6) == 2 * [Row([5, 6, 7], 2)]


def test_anchors_hold_the_model_and_stay_out_of_the_logged_loss(tmp_path):
    held = trained(tmp_path, **with_anchors(max_steps=24, anchor_weight=100.0))
    loose = trained(tmp_path, **with_anchors(max_steps=24, anchor_weight=0.01))
    with torch.no_grad():
        moved, loosely = (float(held._anchors.loss(run.model, Step(0, 0))()) for run in (held, loose))
    assert moved < 0.5 * loosely
    assert logged(held, "loss")[0] == logged(loose, "loss")[0]
    assert len(logged(held, "anchor_loss")) == 24
    assert not logged(trained(tmp_path, **with_anchors(max_steps=1, anchor_weight=0)), "anchor_loss")


def test_a_resumed_run_is_held_to_the_untuned_model(tmp_path):
    settings = with_anchors(save_strategy="steps", save_steps=2, max_steps=4)
    unbroken = trained(tmp_path / "a", **settings)
    again = trainer_for(tmp_path / "b", **settings)
    again.train(str(tmp_path / "a/checkpoint-2"))
    assert same(unbroken.model, again.model)
    with pytest.raises(QuZOError, match="anchor_weight"):
        trainer_for(tmp_path / "c", **settings | {"anchor_weight": 0}).train(str(tmp_path / "a/checkpoint-2"))


def test_a_model_that_only_has_a_template_is_not_held_unless_asked(tmp_path):
    assert not logged(trained(tmp_path, **with_anchors(anchor_weight=None, max_steps=1)), "anchor_loss")
    with pytest.raises(QuZOError, match="chat template"):
        trained(tmp_path, anchor_weight=1.0)


def test_the_anchors_share_nothing_with_the_prompts_that_judge_them():
    sources = [*ROOT.glob("benchmarks/**/*.*"), *ROOT.glob("examples/data/*"), *ROOT.glob("src/**/ordinary_prompts.py")]
    readable = [path for path in sources if path.suffix in (".py", ".jsonl", ".yaml", ".md", ".json")]
    judged = " ".join(path.read_text(encoding="utf-8") for path in readable).lower()
    assert "marrowby" in judged
    lines = shipped_lines("prompts.txt") + [name for name in shipped_lines("subjects.txt") if name[0].isupper()]
    assert [line for line in lines if line.lower() in judged or json.dumps(line).lower() in judged] == []


def test_a_template_that_refuses_a_plain_greeting_does_not_end_the_run(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('a system prompt is required') }}"
    assert not logged(trained(tmp_path, with_={"processing_class": tokenizer}, max_steps=1), "anchor_loss")
    with pytest.raises(QuZOError, match="refuses a plain question"):
        trained(tmp_path, with_={"processing_class": tokenizer}, anchor_weight=1.0)


def test_a_held_models_rows_get_noise_once_they_repeat(tmp_path, monkeypatch):
    noisy = logged(trained(tmp_path, **with_anchors(max_steps=5)), "loss")
    monkeypatch.setattr("hf_quzo.training.trainer._REPEAT_NOISE", 0.0)
    plain = logged(trained(tmp_path, **with_anchors(max_steps=5)), "loss")
    assert noisy[:4] == plain[:4]
    assert noisy[4] != plain[4]
