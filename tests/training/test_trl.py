import math

import peft
import pytest
import torch
import trl
from datasets import Dataset
from runs import gain, logged, same
from tiny import logits_of, save_tiny

from hf_quzo import (
    QuZODPOConfig,
    QuZODPOTrainer,
    QuZOError,
    QuZOKTOConfig,
    QuZOKTOTrainer,
    QuZOSFTConfig,
    QuZOSFTTrainer,
    load_model,
)

PAIRS = [(f"{number} is", " odd" if number % 2 else " even") for number in range(32)]
FORMS = {
    "text": [{"text": prompt + answer} for prompt, answer in PAIRS],
    "completion": [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS],
    "chat": [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": a}]} for p, a in PAIRS],
}
PREFERENCES = Dataset.from_list([{"prompt": prompt, "chosen": " yes", "rejected": " no"} for prompt, _ in PAIRS])
QUIET = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "max_steps": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("base"))


def sft(base, folder, form="completion", peft_config=None, **settings):
    data = Dataset.from_list(FORMS[form])
    args = QuZOSFTConfig(str(folder), **QUIET | settings)
    return QuZOSFTTrainer(base, args, train_dataset=data, eval_dataset=data, peft_config=peft_config)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_sft_learns_from_each_form_of_data(form, packing, base, tmp_path):
    trainer = sft(base, tmp_path, form, packing=packing, max_length=64, learning_rate=4)
    assert gain(trainer) > 0.2
    assert trainer.estimator.name == "probe"
    trainer.save_model()
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(trainer.model))


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_token_counts_and_metrics_are_those_of_trl_itself(estimator, base, tmp_path):
    shared = {"learning_rate": 0, "max_steps": 2, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    ours = sft(base, tmp_path, estimator=estimator, perturbation_scale=1e-6 if estimator == "qrge2" else None, **shared)
    args = trl.SFTConfig(str(tmp_path), bf16=False, use_cpu=True, **QUIET | shared)
    theirs = trl.SFTTrainer(load_model(base), args, train_dataset=Dataset.from_list(FORMS["completion"]))
    for trainer in (ours, theirs):
        trainer.train()
    for name in ("loss", "num_tokens", "entropy", "mean_token_accuracy"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3)


def test_a_batch_that_is_run_in_parts_has_the_same_loss_and_tokens(base, tmp_path, monkeypatch):
    whole, split = (sft(base, tmp_path, max_steps=2, learning_rate=0, activations="float") for _ in range(2))
    whole.train()
    monkeypatch.setattr("hf_quzo.modeling.rows.TOKENS_AT_ONCE", 50)
    sizes = []
    split.model.register_forward_hook(lambda _model, _inputs, output: sizes.append(len(output.get("log_probs", ()))))
    split.train()
    assert 0 < max(sizes) < 16
    for name in ("loss", "num_tokens"):
        assert logged(split, name) == pytest.approx(logged(whole, name), rel=1e-4)


def test_sft_with_lora_resumes_with_its_token_count(base, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 5, "peft_config": peft.LoraConfig(target_modules="all-linear")}
    unbroken, again = sft(base, tmp_path / "a", **settings), sft(base, tmp_path / "b", **settings)
    unbroken.train()
    again.train(str(tmp_path / "a/checkpoint-5"))
    assert same(unbroken.model, again.model)
    assert logged(again, "num_tokens") == logged(unbroken, "num_tokens")


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
@pytest.mark.parametrize("reference", ["copy", "precomputed", "adapter off"])
def test_dpo_starts_level_with_its_quantized_reference_and_learns(reference, estimator, base, tmp_path):
    settings = {"weights": "int4", "estimator": estimator, "precompute_ref_log_probs": reference == "precomputed"}
    lora = peft.LoraConfig(target_modules="all-linear") if reference == "adapter off" else None
    args = QuZODPOConfig(str(tmp_path), **QUIET | settings | {"max_steps": 15 if estimator == "probe" else 60})
    trainer = QuZODPOTrainer(base, args=args, train_dataset=PREFERENCES, eval_dataset=PREFERENCES, peft_config=lora)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    trainer.train()
    assert trainer.evaluate()["eval_rewards/margins"] > 0.02


@pytest.mark.parametrize("reference", ["copy", "precomputed", "adapter off"])
def test_kto_raises_good_replies_and_lowers_bad_ones(reference, base, tmp_path):
    marks = {" yes": True, " no": False}
    rows = [{"prompt": p, "completion": reply, "label": mark} for p, _ in PAIRS for reply, mark in marks.items()]
    data = Dataset.from_list(rows)
    lora = peft.LoraConfig(target_modules="all-linear") if reference == "adapter off" else None
    args = QuZOKTOConfig(
        str(tmp_path), **QUIET, weights="int4", learning_rate=4, precompute_ref_log_probs=reference == "precomputed"
    )
    trainer = QuZOKTOTrainer(base, args=args, train_dataset=data, eval_dataset=data, peft_config=lora)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(0.5, abs=1e-4)
    trainer.train()
    scores = trainer.evaluate()
    assert trainer.estimator.name == "probe"
    assert scores["eval_rewards/rejected"] < -0.02 < 0.02 < scores["eval_rewards/chosen"]


def test_kto_cuts_no_marked_reply(base, tmp_path):
    rows = [{"prompt": chat("Q"), "completion": chat("", "a" * n)[1:], "label": n < 3} for n in (1, 2, 3, 40)]
    args = QuZOKTOConfig(str(tmp_path), **QUIET, max_length=32)
    with pytest.warns(UserWarning, match=r"Left out 1 row\b"):
        trainer = QuZOKTOTrainer(base, args=args, train_dataset=Dataset.from_list(rows))
    replies = [trainer.processing_class.decode(ids) for ids in trainer.train_dataset["completion_ids"]]
    assert sorted(replies) == ["a</s>", "aa</s>", "aaa</s>"]


def test_trls_own_config_is_taken_without_its_learning_rate(base, tmp_path):
    data = Dataset.from_list(FORMS["text"])
    trainer = QuZOSFTTrainer(
        base, trl.SFTConfig(str(tmp_path), use_cpu=True, max_length=9, **QUIET), train_dataset=data
    )
    assert (trainer.args.learning_rate, trainer.args.max_length) == (None, 9)
    with pytest.raises(QuZOError, match="Leave learning_rate unset"):
        sft(base, tmp_path, learning_rate=2e-5)


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(texts)]


def prepared(base, folder, rows, **settings):
    """Of each row that the trainer will read, the text and the part of it that is in the loss."""
    trainer = QuZOSFTTrainer(
        base, QuZOSFTConfig(str(folder), **QUIET | settings), train_dataset=Dataset.from_list(rows)
    )
    decode = trainer.processing_class.decode
    return [
        (decode(row["input_ids"]), decode([label for label in row["labels"] if label != -100]))
        for row in trainer.train_dataset
    ]


def test_sft_learns_every_reply_of_a_chat_past_the_models_context(base, tmp_path):
    messages = chat(*(f"{side}{n}." for n in range(60) for side in "QA"))
    rows = prepared(base, tmp_path, [{"messages": messages}])
    assert "".join(supervised for _, supervised in rows) == "".join(f"A{n}.</s>" for n in range(60))


def test_sft_leaves_out_and_counts_a_row_that_it_would_cut_and_splits_plain_text(base, tmp_path):
    rows = [{"prompt": "Q", "completion": " A"}, {"prompt": "Q", "completion": " A" * 20}]
    with pytest.warns(UserWarning, match="Left out 1 row with more than 16 tokens"):
        assert prepared(base, tmp_path, rows, max_length=16) == [("Q A</s>", " A</s>")]
    blocks = prepared(base, tmp_path, [{"text": "abcdefghij" * 4}], max_length=16)
    assert "".join(text for text, _ in blocks) == "abcdefghij" * 4 + "</s>"


def test_sft_keeps_a_masked_reply_out_of_the_loss_and_refuses_an_image(base, tmp_path):
    messages = [message | {"weight": int(n == 3)} for n, message in enumerate(chat("a", "rude", "b", "kind"))]
    assert [supervised for _, supervised in prepared(base, tmp_path, [{"messages": messages}])] == ["kind</s>"]
    parts = [[{"type": kind, "text": "a"}] for kind in ("image", "text")]
    with pytest.raises(QuZOError, match="only text can be learnt"):
        prepared(base, tmp_path, [{"messages": chat(*parts)}])


def test_a_short_run_prepares_only_a_sample_of_a_large_data_set(base, tmp_path):
    assert len(prepared(base, tmp_path, [{"text": f"{n}"} for n in range(20_000)])) == 2_000
    args = QuZODPOConfig(str(tmp_path), **QUIET | {"max_steps": 1}, precompute_ref_log_probs=True)
    assert len(QuZODPOTrainer(base, args=args, train_dataset=PREFERENCES).train_dataset) == 16


def test_dpo_keeps_the_prompt_and_the_chosen_reply_whole_or_leaves_the_pair_out(base, tmp_path):
    rows = [{"prompt": "Q", "chosen": " a" * times, "rejected": " b" * 20} for times in (1, 20)]
    args = QuZODPOConfig(str(tmp_path), **QUIET, max_length=16)
    with pytest.warns(UserWarning, match=r"Left out 1 row\b"):
        (row,) = QuZODPOTrainer(base, args=args, train_dataset=Dataset.from_list(rows)).train_dataset
    assert [len(row[name]) for name in ("prompt_ids", "chosen_ids", "rejected_ids")] == [1, 3, 15]
