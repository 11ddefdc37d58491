import math

import datasets
import peft
import pytest
import torch
import transformers as hf
from runs import config, logged, same, snapshot
from tiny import tiny_model, tiny_tokenizer

from hf_quzo import QuZOConfig, QuZOError, QuZOTrainer, quantize
from hf_quzo.quant.randomness import Stream
from hf_quzo.training.sampling import complete

ROWS = [{"prompt": "row " + "x" * (index % 3) + f"{index}:", "wanted": "78"} for index in range(24)]
CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]


def share_wanted(prompts, completions, wanted, **_):
    texts = [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]
    return [
        sum(map(allowed.__contains__, text)) / max(len(text), 1) for text, allowed in zip(texts, wanted, strict=True)
    ]


def trainer_on(folder, funcs=share_wanted, rows=ROWS, with_=None, **settings):
    usual = {"max_completion_length": 3, "per_device_train_batch_size": 8, "num_generations": 8}
    given = {"model": tiny_model(), "train_dataset": rows[:16], "eval_dataset": rows[16:21]}
    given |= {"processing_class": tiny_tokenizer(), **(with_ or {})}
    return QuZOTrainer(args=config(folder, **usual | settings), reward_funcs=funcs, **given)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (ROWS, {"max_steps": 15}),
        (
            CHATS,
            {"weights": "int4", "max_steps": 15, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        ),
        (ROWS, {"max_steps": 15, "with_": {"peft_config": peft.LoraConfig(target_modules="all-linear")}}),
    ],
    ids=["plain", "chats", "lora"],
)
def test_the_reward_rises_on_held_out_rows(rows, settings, tmp_path):
    trainer = trainer_on(tmp_path, rows=rows, learning_rate=4, max_completion_length=1, num_generations=64, **settings)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert trainer.evaluate()["eval_reward"] > before + 0.3
    assert sum(logged(trainer, "reward")[-5:]) > sum(logged(trainer, "reward")[:5])


def test_qrge2_raises_the_reward_of_its_samples(tmp_path):
    trainer = trainer_on(tmp_path, estimator="qrge2", max_steps=20, max_completion_length=1, num_generations=64)
    trainer.train()
    assert trainer.estimator.algorithm == "qrge2_per_row"
    assert sum(logged(trainer, "reward")[-5:]) > 3 * sum(logged(trainer, "reward")[:5])


def test_functions_get_trls_arguments_and_evaluation_gives_their_weighted_means(tmp_path):
    seen = []

    def everything(**arguments):
        seen.append(arguments)
        return torch.tensor([float(prompt[0]["content"][-3:-1]) for prompt in arguments["prompts"]])

    def sometimes(completions):
        return [1, *[None] * (len(completions) - 1)]

    trainer = trainer_on(tmp_path, [everything, sometimes], CHATS, reward_weights=[1, 10], per_device_eval_batch_size=2)
    metrics = trainer.evaluate()
    trls = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
    assert seen[0].keys() == {*trls, "wanted"}
    assert seen[0]["completions"][0][0]["role"] == "assistant"
    assert (metrics["eval_rewards/everything/mean"], metrics["eval_rewards/sometimes/mean"]) == (18, 1)
    assert metrics["eval_reward"] == -metrics["eval_loss"] == 18 + 10 * 3 / 5


def test_a_resumed_run_samples_and_ends_the_same(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 4, "num_generations": 32}
    unbroken, resumed = (trainer_on(tmp_path / name, **saving) for name in "ab")
    unbroken.train()
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert same(unbroken.model, resumed.model)
    assert logged(unbroken, "reward") == logged(resumed, "reward")


def test_streamed_prompts_train(tmp_path):
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    trainer = trainer_on(tmp_path, with_={"train_dataset": stream}, max_steps=2, num_generations=32)
    trainer.train()
    assert sum(logged(trainer, "codes_changed")) > 0


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_a_flat_reward_changes_nothing_and_is_reported(estimator, tmp_path, caplog):
    flat = {"max_steps": 10, "num_generations": 3, "max_completion_length": 1, "estimator": estimator}
    trainer = trainer_on(tmp_path, lambda completions: [0.1] * len(completions), **flat)
    before = snapshot(trainer.model)
    trainer.train()
    assert same(before, trainer.model)
    assert "give partial credit" in caplog.text


@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_copies_that_share_a_padded_prompts_pass_write_what_it_would_alone(arch):
    model, tokenizer, prompts = quantize(tiny_model(arch)), tiny_tokenizer(), [[40, 41, 42, 43], [50], [60, 61]]
    alone = [complete(model, tokenizer, [prompt], 5)[0] for prompt in prompts for _ in range(2)]
    assert complete(model, tokenizer, prompts, 5, copies=2, temperature=1e-5, stream=Stream()) == alone


def test_samples_follow_the_models_distribution():
    model = quantize(tiny_model())
    drawn = torch.tensor(complete(model, tiny_tokenizer(), [[40]], 1, copies=4000, temperature=0.3, stream=Stream()))
    chances = (model(torch.tensor([[40]])).logits[0, 0] / 0.3).softmax(0)
    assert (drawn[:, 0].bincount(minlength=len(chances)) / 4000 - chances).abs().max() < 0.025


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"funcs": []}, "is empty"),
        ({"funcs": "org/reward-model"}, "plain functions"),
        ({"funcs": lambda text: [0]}, "cannot be called.*text.*wanted"),
        ({"funcs": lambda completions: 1.0}, "returned a float. Return a list of 5"),
        ({"funcs": lambda completions: [1.0]}, "returned a list of 1"),
        ({"funcs": lambda completions: ["1"] * 5}, "finite numbers"),
        ({"funcs": lambda completions: [math.nan] * 5}, "finite numbers"),
        ({"reward_weights": [1, 2]}, "for each of 1"),
        ({"rows": [{"text": "a"}] * 24}, "needs a column `prompt`.*has text"),
        ({"rows": [{"prompt": ""}] * 24}, "not empty"),
        ({"rows": [{"prompt": "a" * 600}] * 24}, "Shorten it"),
        ({"rows": CHATS, "with_": {"processing_class": tiny_tokenizer("bert")}}, "no chat template"),
        ({"with_": {"processing_class": None}}, "need a tokenizer"),
        ({"with_": {"data_collator": hf.default_data_collator}}, "remove data_collator"),
        ({"with_": {"model": tiny_model("bert")}}, "causal language model"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(arguments, message, tmp_path):
    with pytest.raises(QuZOError, match=message):
        trainer_on(tmp_path, **arguments).evaluate()


def test_one_generation_is_refused():
    with pytest.raises(QuZOError, match="2 or more"):
        QuZOConfig(num_generations=1)
