import math

import peft
import pytest
import torch
import trl
from datasets import Dataset
from runs import logged, same
from tiny import logits_of, save_tiny, tiny_model, tiny_tokenizer

from hf_quzo import QuZOError, QuZOGRPOConfig, QuZOGRPOTrainer
from hf_quzo.estimators import Step
from hf_quzo.training.grpo import GRPOSettings, advantages_of

PROMPTS = Dataset.from_list([{"prompt": "row " + "x" * (index % 3) + f"{index}:"} for index in range(16)])
QUIET = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}
RATE = 4  # a tiny model with random weights needs long steps
LORA = peft.LoraConfig(target_modules="all-linear")


def is_seven(completions, **columns):
    return [float(text == "7") for text in completions]


def first_token(completion_ids, **columns):
    return [tokens[0] % 7 for tokens in completion_ids]


def grpo(folder, funcs=is_seven, with_=None, **settings):
    usual = {"max_steps": 10, "max_completion_length": 1, "num_generations": 128, "per_device_train_batch_size": 512}
    given = {"train_dataset": PROMPTS, "eval_dataset": PROMPTS, "processing_class": tiny_tokenizer(), **(with_ or {})}
    return QuZOGRPOTrainer(tiny_model(), funcs, QuZOGRPOConfig(str(folder), **QUIET | usual | settings), **given)


def divergence(logits, start):
    return float((logits.softmax(2) * (logits.log_softmax(2) - start.log_softmax(2))).sum(2).mean())


def test_a_script_ports_by_two_names(tmp_path):
    def measured(completions, log_metric, log_extra, **columns):
        log_metric("size", 3)
        log_extra("upper", [text.upper() for text in completions])
        return is_seven(completions)

    sizes = {"num_generations": 128, "per_device_train_batch_size": 64, "gradient_accumulation_steps": 8}
    logs = {"log_completions": True, "num_completions_to_print": 1, "logging_steps": 4}
    args = trl.GRPOConfig(
        str(tmp_path), max_completion_length=1, epsilon_high=0.28, learning_rate=RATE, **QUIET | sizes | logs
    )
    base = save_tiny("llama", tmp_path / "base")
    trainer = QuZOGRPOTrainer(model=base, reward_funcs=measured, args=args, train_dataset=PROMPTS)
    before = trainer.evaluate(PROMPTS)["eval_reward"]
    trainer.train()
    assert trainer.state.global_step == 3 * 16 * 128 // 512
    assert trainer.evaluate(PROMPTS)["eval_reward"] > before + 0.1
    assert logged(trainer, "size") == [3, 3, 3]
    table = Dataset.from_parquet(str(tmp_path / "completions/completions_00004.parquet"))
    assert len(table) == 512
    assert table.column_names == ["step", "prompt", "completion", "measured", "upper", "advantage"]


def test_what_is_punished_becomes_rare(tmp_path):
    trainer = grpo(tmp_path, lambda completions: [-reward for reward in is_seven(completions)], learning_rate=RATE)
    tokens = trainer.processing_class("row 3:", return_tensors="pt")
    seven = trainer.processing_class.convert_tokens_to_ids("7")
    before = trainer.model(**tokens).logits[0, -1].softmax(0)[seven]
    trainer.train()
    assert trainer.model(**tokens).logits[0, -1].softmax(0)[seven] < before * 0.75


@pytest.mark.parametrize("adapter", [None, LORA], ids=["codes", "lora"])
def test_beta_holds_the_model_near_its_start_up_to_the_last_step_and_across_a_resume(adapter, tmp_path):
    settings = {"with_": {"peft_config": adapter}, "save_strategy": "steps", "save_steps": 9}
    free = grpo(tmp_path / "free", with_=settings["with_"])
    held = grpo(tmp_path / "held", beta=5, **settings)
    resumed = grpo(tmp_path / "resumed", beta=5, **settings)
    start = logits_of(held.model)
    tokens = held.processing_class("row 3:", return_tensors="pt")
    untuned = held.model(**tokens).logits[:, -1:].detach()
    free.train()
    held.train()
    resumed.train(str(tmp_path / "held/checkpoint-9"))
    moved = [divergence(trainer.model(**tokens).logits[:, -1:].detach(), untuned) for trainer in (free, held)]
    assert moved[1] < moved[0] / 3
    assert not torch.equal(logits_of(held.model), start)
    assert logged(held, "kl")[0] == 0 < logged(held, "kl")[-1]
    assert not any(logged(held, "codes_changed")[:-1])
    assert same(held.model, resumed.model)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.5, "temperature": 0.7},
        {"beta": 0.5, "use_bias_correction_kl": False, "loss_type": "grpo"},
        *({"loss_type": name} for name in ("bnpo", "dr_grpo", "cispo", "sapo", "luspo")),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_the_gradient_over_micro_batches_is_trls(settings, tmp_path, monkeypatch):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    settings = settings | sizes | {"max_completion_length": 4}
    ours = grpo(tmp_path, first_token, {"peft_config": LORA}, activations="float", **settings)
    model = ours.model
    model.generation_config.eos_token_id = list(range(2, 80))  # so that lengths differ
    ours._set_reference()
    weights = [parameter for name, parameter in model.named_parameters() if "lora_B" in name]
    for weight in weights:
        weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    rows = PROMPTS.to_list()
    rollouts = ours._rewards.sample(model, [rows[:2], rows[2:4]], ours.state, Step(0, 0, 0, 2))
    monkeypatch.setattr("hf_quzo.modeling.rows.TOKENS_AT_ONCE", 20)
    losses = [ours._rewards.loss_of(model, rollout) for rollout in rollouts]
    assert len(losses[0].parts) > 1
    found = torch.autograd.grad(losses[1]() + sum(part() for part in losses[0].parts), weights)

    args = trl.GRPOConfig(str(tmp_path), bf16=False, activation_checkpointing=False, **QUIET | settings)
    theirs = trl.GRPOTrainer(model, first_token, args, PROMPTS, processing_class=tiny_tokenizer())
    theirs.current_gradient_accumulation_steps = 2
    model.train()
    tokens = sum(rollout.lengths.sum() for rollout in rollouts)
    total = sum(theirs._compute_loss(model, as_trl_has_it(rollout, ours, theirs, tokens)) for rollout in rollouts)
    for own, wanted in zip(found, torch.autograd.grad(total, weights), strict=True):
        assert (own - wanted).norm() < 1e-3 * wanted.norm()


def as_trl_has_it(rollout, ours, theirs, tokens):
    inputs = {"advantages": rollout.advantages.float(), "num_items_in_batch": tokens}
    for place, (name, side) in enumerate([("prompt", "left"), ("completion", "right")]):
        ids = [torch.tensor(sample[place]) for sample in rollout.samples]
        inputs[f"{name}_ids"] = trl.trainer.utils.pad(ids, 1, side)
        inputs[f"{name}_mask"] = trl.trainer.utils.pad([torch.ones_like(row) for row in ids], 0, side)
    whole = [torch.cat([inputs[f"prompt_{part}"], inputs[f"completion_{part}"]], 1) for part in ("ids", "mask")]
    with torch.no_grad(), ours.model.disable_adapter():
        kept = inputs["completion_ids"].shape[1]
        inputs["ref_per_token_logps"] = theirs._get_per_token_logps_and_entropies(ours.model, *whole, kept)[0]
    return inputs


@pytest.mark.parametrize(("scale", "size"), [("none", 1), ("group", 2**-0.5), ("batch", 3.2**-0.5)])
def test_advantages_are_centred_in_each_group_and_skip_what_has_no_reward(scale, size):
    groups = torch.tensor([[0, 2, math.nan], [4, 4, 4]])
    found = advantages_of(groups, groups, GRPOSettings(scale_rewards=scale))
    assert found.flatten().tolist() == pytest.approx([-size, size, 0, 0, 0, 0], rel=1e-3)


def test_top_k_narrows_the_samples(tmp_path):
    trainer = grpo(tmp_path, top_k=3)
    (rollout,) = trainer._rewards.sample(trainer.model, [PROMPTS.to_list()[:1]], trainer.state, Step(0, 0))
    assert len(set(rollout.samples)) == 3


def test_truncated_completions_can_be_masked(tmp_path):
    trainer = grpo(tmp_path, first_token, mask_truncated_completions=True)
    (rollout,) = trainer._rewards.sample(trainer.model, [PROMPTS.to_list()], trainer.state, Step(0, 0))
    assert rollout.weights.any()
    assert (rollout.weights > 0).tolist() == [completion == (2,) for _, completion in rollout.samples]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_vllm": True}, "use_vllm"),
        ({"num_iterations": 2}, "num_iterations"),
        ({"steps_per_generation": 3}, "steps_per_generation"),
        ({"generation_batch_size": 1024}, "generation_batch_size"),
        ({"repetition_penalty": 1.2}, "repetition_penalty"),
        ({"entropy_coef": 0.1}, "entropy_coef"),
        ({"sync_ref_model": True}, "sync_ref_model"),
        ({"loss_type": "vespo"}, "loss_type"),
        ({"beta": -1}, "beta"),
        ({"top_p": 0}, "top_p"),
        ({"beta": 0.1, "estimator": "mezo"}, "beta needs the untuned codes"),
        ({"with_": {"tools": [len]}}, "tools"),
        ({"funcs": None}, "reward_funcs is empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(settings, named, tmp_path):
    with pytest.raises(QuZOError, match=named):
        grpo(tmp_path, **settings).train()
