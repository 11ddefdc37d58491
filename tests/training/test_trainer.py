import itertools
import math

import datasets
import pytest
import torch
import transformers as hf
from runs import codes, config, gain, logged, rows, same, snapshot, trained, trainer_for
from tiny import logits_of, save_tiny, tiny_model

from hf_quzo import DivergenceError, QuZOConfig, QuZOError, QuZOTrainer, load_model, quantize
from hf_quzo.quant import quantized_layers

ESTIMATORS = ["probe", "backprop", "qrge2", "qrge1", "mezo"]


@pytest.mark.parametrize("weights", ["int8", "int4", "int2", "float8"])
def test_probe_learns_on_every_grid_and_ends_as_codes_alone(weights, tmp_path):
    trainer = trainer_for(tmp_path, weights=weights, max_steps=30)
    assert gain(trainer) > 1
    assert not any("pending" in name for name in trainer.model.state_dict())
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    trainer.save_model()
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(trainer.model))


@pytest.mark.parametrize("arch", ["gpt2", "roberta", "bert", "t5"])
def test_auto_learns_on_each_architecture_and_says_what_it_chose(arch, tmp_path, caplog):
    trainer = trainer_for(tmp_path, arch, max_steps=40)
    assert gain(trainer) > 0.3
    assert trainer.estimator.name == "probe"
    assert "uses probe: " in caplog.text


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("estimator", ["qrge2", "qrge1", "mezo"])
def test_weight_space_estimators_learn(estimator, weights, tmp_path):
    assert gain(trainer_for(tmp_path, estimator=estimator, weights=weights, max_steps=150)) > 0.1


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
@pytest.mark.parametrize("numerics", ["bf16", "int8 activations"])
def test_low_precision_compute_learns(estimator, numerics, tmp_path):
    model = quantize(tiny_model().bfloat16()) if numerics == "bf16" else quantize(tiny_model(), activations="int8")
    assert gain(trainer_for(tmp_path, model=model, estimator=estimator, max_steps=50)) > 0.1


@pytest.mark.parametrize("arch", ["llama", "roberta", "bert"])
def test_a_new_head_learns(arch, tmp_path):
    model = tiny_model(arch, hf.AutoModelForSequenceClassification)
    data = {"train_dataset": rows(arch, head=True), "eval_dataset": rows(arch, 16, head=True)}
    trainer = trained(tmp_path, model=model, with_=data, max_steps=40)
    assert trainer.estimator.name == "probe"
    assert trainer.evaluate()["eval_loss"] < 0.3


@pytest.mark.parametrize("weights", ["int8", "int4", "float8"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_at_rate_zero_nothing_changes_and_the_logged_loss_is_the_true_one(estimator, weights, tmp_path):
    one_batch = {"train_dataset": rows(count=16)}
    trainer = trainer_for(tmp_path, with_=one_batch, estimator=estimator, weights=weights, learning_rate=0, max_steps=2)
    before = snapshot(trainer.model)
    trainer.train()
    assert same(before, trainer.model)
    assert logged(trainer, "loss")[0] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-3)


def test_logs_show_the_share_of_codes_that_changed(tmp_path):
    trainer = trainer_for(tmp_path, estimator="qrge2", pending_rank=0, max_steps=1)
    before = codes(trainer.model)
    trainer.train()
    assert logged(trainer, "codes_changed") == [pytest.approx(float((codes(trainer.model) != before).float().mean()))]
    assert 0 < logged(trainer, "codes_clamped")[0] < 0.01


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_steps_use_no_dropout_and_no_global_randomness(estimator, tmp_path):
    seen, states = [], []

    class Watch(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            states.append(torch.get_rng_state())

        on_step_end = on_step_begin

    trainer = trainer_for(tmp_path, "gpt2", estimator=estimator, with_={"callbacks": [Watch()]}, max_steps=1)
    for layer in quantized_layers(trainer.model).values():
        layer.register_forward_hook(
            lambda module, _, output: seen.append(module.training or (output.requires_grad and estimator == "qrge2"))
        )
    trainer.train()
    assert seen and not any(seen)
    assert torch.equal(*states)


def test_the_seed_decides_the_result(tmp_path):
    first, again, other = (trained(tmp_path, seed=seed).model for seed in (1, 1, 2))
    assert same(first, again)
    assert not same(first, other)


@pytest.mark.parametrize("estimator", ["qrge2", "mezo"])
def test_accumulation_makes_the_larger_batchs_update(estimator, tmp_path):
    start = codes(quantize(tiny_model()))
    rule = {"estimator": estimator, "pending_rank": 0}
    whole = trained(tmp_path, **rule)
    parts = trained(tmp_path, **rule, per_device_train_batch_size=4, gradient_accumulation_steps=4)
    assert logged(parts, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-3)
    assert (codes(parts.model) != codes(whole.model)).sum() < 0.01 * (codes(whole.model) != start).sum()


def test_micro_batches_teach_as_well_as_whole_ones(tmp_path):
    runs = [{"max_steps": 25, "seed": seed} for seed in (0, 1)]
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    whole, parts = (sum(gain(trainer_for(tmp_path, **run, **how)) for run in runs) for how in ({}, split))
    assert 0.85 < parts / whole < 1.15


def test_a_streaming_data_set_trains(tmp_path):
    stream = datasets.Dataset.from_list(rows()).to_iterable_dataset()
    assert gain(trainer_for(tmp_path, with_={"train_dataset": stream}, max_steps=10, learning_rate=4)) > 0.3


def test_an_id_plain_arguments_and_model_init_are_taken(tmp_path):
    folder = save_tiny("llama", tmp_path / "base")
    plain = hf.TrainingArguments(tmp_path, max_steps=2, logging_steps=1, report_to="none", bf16=True, use_cpu=True)
    by_id = QuZOTrainer(folder, plain, train_dataset=rows())
    by_init = QuZOTrainer(args=config(tmp_path, weights="int4"), model_init=lambda: tiny_model(), train_dataset=rows())
    for trainer in (by_id, by_init):
        trainer.train()
        assert max(logged(trainer, "learning_rate")) == trainer.estimator.learning_rate
    assert by_init.model.config.quantization_config.weights == "int4"


def test_target_modules_choose_the_layers(tmp_path):
    model = trained(tmp_path, target_modules=["layers.0.mlp.up_proj", "layers.0.mlp.gate_proj"]).model
    fresh = quantized_layers(quantize(tiny_model()))
    changed = [
        name for name, layer in quantized_layers(model).items() if not torch.equal(layer.codes, fresh[name].codes)
    ]
    assert changed == ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"]
    with pytest.raises(QuZOError, match=r"matches no quantized layer.*down_proj"):
        trainer_for(tmp_path, target_modules=["dense"])


class Ranked(QuZOTrainer):
    """The rank of the right token, which has no gradient."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        outputs = model(**inputs)
        logits = outputs.logits[:, :-1][labels != -100]
        loss = (logits > logits.gather(1, labels[labels != -100][:, None])).float().mean()
        return (loss, outputs) if return_outputs else loss


def test_a_loss_without_a_gradient_falls_back_to_qrge2_at_its_own_rate(tmp_path, caplog):
    trainer = trainer_for(tmp_path, trainer=Ranked, max_steps=100)
    assert gain(trainer) > 0.05
    assert "not a differentiable" in caplog.text
    assert max(logged(trainer, "learning_rate")) == pytest.approx(trainer.estimator.learning_rate)
    with pytest.raises(QuZOError, match="estimator='qrge2'"):
        trained(tmp_path, trainer=Ranked, estimator="probe")


def test_probe_follows_a_custom_differentiable_loss(tmp_path):
    def prefer_token_99(outputs, labels, num_items_in_batch):
        return -outputs.logits[:, 2].log_softmax(1)[:, 99].mean()

    trainer = trainer_for(tmp_path, with_={"compute_loss_func": prefer_token_99}, max_steps=15, learning_rate=4)
    assert gain(trainer) > 1
    assert trainer.estimator.name == "probe"


def spoiling(steps):
    class Spoiled(QuZOTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (math.nan if self.state.global_step in steps else 1)

    return Spoiled


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_a_non_finite_loss_skips_its_update(estimator, tmp_path, caplog):
    states = []

    class Watch(hf.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            states.append(snapshot(model))

    watched = {"callbacks": [Watch()]}
    trainer = trained(tmp_path, trainer=spoiling({0, 2}), with_=watched, estimator=estimator, max_steps=8)
    assert [math.isnan(loss) for loss in logged(trainer, "loss")[:4]] == [True, False, True, False]
    assert [same(*pair) for pair in itertools.pairwise(states[:5])] == [True, False, True, False]
    assert "step 3 is not finite" in caplog.text


def test_persistent_divergence_stops_the_run_with_advice(tmp_path):
    with pytest.raises(DivergenceError, match="not finite for 10 steps"):
        trained(tmp_path, trainer=spoiling(range(99)), max_steps=20)
    learnt = trained(tmp_path, max_steps=50, learning_rate=4).model
    with pytest.raises(DivergenceError, match="learning_rate="):
        trained(tmp_path, model=learnt, estimator="qrge2", pending_rank=0, learning_rate=0.1, max_steps=80)


def test_a_batch_without_labels_does_no_harm(tmp_path):
    blank = [row | {"labels": [-100] * len(row["labels"])} for row in rows(count=16)]
    settings = {"train_sampling_strategy": "sequential", "learning_rate": 4}
    trainer = trainer_for(tmp_path, with_={"train_dataset": blank + rows()}, **settings)
    assert gain(trainer) > 0.1
    assert trainer.estimator.name == "probe"


def test_a_rate_from_adam_is_refused(tmp_path, caplog):
    for attempt in (
        lambda: QuZOConfig(estimator="probe", learning_rate=5e-5),
        lambda: trainer_for(tmp_path, learning_rate=2e-4),
        lambda: trained(tmp_path, trainer=spoiling(()), learning_rate=2e-4),
    ):
        with pytest.raises(QuZOError, match="Leave learning_rate unset"):
            attempt()
    trainer_for(tmp_path, estimator="qrge2", learning_rate=1e-6)
    assert "will learn very little" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"deepspeed": "zero.json"}, "device_map"),
        ({"fsdp": True}, "device_map"),
        ({"optim": "adafactor"}, "Remove `optim`"),
        ({"estimator": "adam"}, "Choose auto"),
        ({"weights": "int3"}, "int8, int4"),
        ({"perturbation_bits": 1}, "from 2 to 8"),
        ({"learning_rate": math.nan}, "0 or more"),
    ],
)
def test_unsupported_settings_are_refused_with_the_remedy(setting, message):
    with pytest.raises(QuZOError, match=message):
        QuZOConfig(**setting)


def test_a_foreign_optimizer_or_quantization_is_refused(tmp_path):
    model = tiny_model()
    with pytest.raises(QuZOError, match="Remove `optimizers`"):
        QuZOTrainer(model, config(tmp_path), optimizers=(torch.optim.AdamW(model.parameters()), None))
    model.quantization_method = "bitsandbytes"
    with pytest.raises(QuZOError, match=r"bitsandbytes.*load_model"):
        QuZOTrainer(model, config(tmp_path))


def test_evaluating_gives_trainers_loss_without_the_logits_of_every_position(tmp_path):
    trainer, widths = trainer_for(tmp_path), []
    expected = hf.Trainer.prediction_step(
        trainer, trainer.model, next(iter(trainer.get_eval_dataloader(rows(count=8)))), True
    )[0]
    trainer.model.lm_head.register_forward_hook(
        lambda _layer, _inputs, logits: widths.append(logits.shape[:-1].numel())
    )
    assert trainer.evaluate(rows(count=8))["eval_loss"] == pytest.approx(float(expected), rel=1e-5)
    assert sum(widths) <= 8
