import math

import peft
import pytest
import torch
import transformers as hf
from runs import gain, logged, rows, same, trained, trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import QuZOError, quantize
from hf_quzo.estimators import Backprop, ProbeConfig, Settings, Step
from hf_quzo.estimators.factors.adam import MOMENTUM, SQUARE_MEMORY, adam_direction
from hf_quzo.estimators.factors.gradients import Gradients
from hf_quzo.estimators.factors.scale import limit_scale, start_scale, update_scale
from hf_quzo.estimators.factors.state import FactorState
from hf_quzo.estimators.factors.update import FactorUpdate
from hf_quzo.estimators.factors.whitening import Whitener, principal_components
from hf_quzo.estimators.targets import FactorSteps, PendingTarget
from hf_quzo.quant import quantized_layers
from hf_quzo.quant.randomness import Stream

BLOCKS = 10
UPPER_BLOCKS = [7, 8, 9]


def text_run(**settings):
    """Every token is scored."""
    data = [{"input_ids": 2 * row["input_ids"], "labels": 2 * row["input_ids"]} for row in rows()]
    model = quantize(tiny_model(layers=BLOCKS), settings.pop("weights", None))
    return {"model": model, "with_": {"train_dataset": data, "eval_dataset": data[:16]}, **settings}


def tuned_layers(model):
    return [name for name, layer in quantized_layers(model).items() if layer.tuned]


@pytest.mark.parametrize("arch", ["llama", "gpt2", "bert"])
def test_backprop_gives_the_gradient_that_autograd_gives_a_lora(arch):
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=16)
    model = peft.get_peft_model(quantize(tiny_model(arch, layers=3)), lora).eval()
    estimator = Backprop(ProbeConfig(depth=1.0))
    estimator.attach(model, Settings())
    model(**tiny_batch(arch)).loss.backward()
    model.requires_grad_(False)
    found = estimator.measure(lambda: model(**tiny_batch(arch)).loss, Step(0, 0))
    assert len(estimator.layers) >= 12
    for target in estimator.layers:
        for ours, exact in (
            (2 * found.left[target.name], target.up.grad),
            (found.right[target.name], target.down.grad),
        ):
            assert (ours - exact).norm() <= 0.03 * exact.norm() + 1e-6


def test_adam_is_torchs():
    parameter = torch.zeros(5, requires_grad=True)
    optimizer = torch.optim.Adam([parameter], 1.0, (MOMENTUM, SQUARE_MEMORY))
    ours = torch.zeros(5)
    moments = {}
    for step, gradient in enumerate(Stream("adam").normal((6, 5)), 1):
        parameter.grad = gradient.clone()
        optimizer.step()
        ours -= adam_direction(gradient, moments, "name", step)
    torch.testing.assert_close(ours, parameter.detach())


def test_whitening_is_the_damped_inverse_root_of_the_covariance():
    x = Stream("inputs").normal((400, 8)) * torch.tensor([30.0, 10, 3, 1, 1, 1, 1, 1])
    covariance = x.T @ x / len(x)
    whiten = Whitener(principal_components(x / len(x) ** 0.5, 8), float(covariance.trace()), damping=0.5)
    matrix = whiten(torch.eye(8))
    product = matrix @ matrix @ (covariance + 0.5 * covariance.trace() / 8 * torch.eye(8))
    torch.testing.assert_close(product / product[0, 0], torch.eye(8), atol=1e-3, rtol=0)
    assert float(whiten(x).square().mean()) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("estimator", "weights", "lowest"), [("probe", "int8", 7), ("probe", "int4", 7), ("backprop", "int4", 2)]
)
def test_text_is_learnt_in_all_projections_of_the_top_blocks_and_rounded_in(estimator, weights, lowest, tmp_path):
    trainer = trainer_for(tmp_path, **text_run(estimator=estimator, weights=weights, max_steps=16))
    assert gain(trainer) > 0.3
    assert [int(name.split(".")[2]) for name in tuned_layers(trainer.model)] == sorted(7 * [*range(lowest, BLOCKS)])
    assert all(layer.pending_left is None for layer in quantized_layers(trainer.model).values())


def test_an_adapter_is_tuned_in_the_top_blocks(tmp_path):
    run = text_run()
    run["with_"]["peft_config"] = peft.LoraConfig(target_modules="all-linear")
    trainer = trained(tmp_path, **run)
    moved = [name for name, value in trainer.model.named_parameters() if "lora_B" in name and value.any()]
    assert trainer.estimator.name == "probe"
    assert sorted({int(name.split(".")[4]) for name in moved}) == UPPER_BLOCKS


def test_a_head_that_scores_every_token_learns(tmp_path):
    model = tiny_model(auto_class=hf.AutoModelForTokenClassification)
    data = [row | {"labels": [token % 2 for token in row["input_ids"]]} for row in rows()]
    trainer = trainer_for(tmp_path, model=model, with_={"train_dataset": data, "eval_dataset": data}, max_steps=16)
    assert gain(trainer) > 0.3
    assert trainer.estimator.name == "probe"


def test_chosen_layers_stay_chosen(tmp_path):
    trainer = trained(tmp_path, **text_run(target_modules=["layers.4.mlp.up_proj"]))
    assert tuned_layers(trainer.model) == ["model.layers.4.mlp.up_proj"]


def test_a_step_does_not_depend_on_the_scale_of_the_loss(tmp_path):
    def pending(scale):
        def loss(outputs, labels, num_items_in_batch):
            return -scale * outputs.logits[:, 2].log_softmax(1)[:, 99].mean()

        lora = peft.LoraConfig(target_modules="all-linear")
        model = trained(tmp_path, with_={"compute_loss_func": loss, "peft_config": lora}, max_steps=3).model
        return torch.cat([value.flatten() for name, value in model.named_parameters() if "lora_B" in name])

    torch.testing.assert_close(pending(1 / 64), pending(64), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("estimator", "step"), [("probe", 3), ("probe", 7), ("backprop", 3)])
def test_a_run_resumes_bit_identically_before_the_rounding_and_within_it(estimator, step, tmp_path):
    settings = {"estimator": estimator, "weights": "int4", "save_strategy": "steps", "save_steps": step, "max_steps": 8}
    unbroken = trained(tmp_path / "a", **text_run(**settings))
    again = trainer_for(tmp_path / "b", **text_run(**settings))
    again.train(str(tmp_path / f"a/checkpoint-{step}"))
    assert same(unbroken.model, again.model)
    assert logged(again, "loss") == logged(unbroken, "loss")


@pytest.mark.parametrize("setting", [{"depth": 0}, {"depth": 1.5}, {"copies": 0}, {"rank": -1}])
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(QuZOError, match=next(iter(setting))):
        ProbeConfig.preset("text", **setting)


def scale_after(slope, learns=True):
    target = PendingTarget("layer", next(iter(quantized_layers(quantize(tiny_model())).values())), 2, 0)
    left, right = target.factors()
    found = Gradients(torch.tensor(1.0), terms=128, left={"layer": torch.full_like(left, slope / left.numel())})
    earlier = FactorSteps(torch.ones_like(left), 0 * right)
    state = FactorState()
    if not learns:
        target.add(earlier, Stream())
    start_scale(state, [target], [found])
    if learns:
        target.add(earlier, Stream())
    ratio = update_scale(state, [target], [found], 2.0)
    assert ratio == pytest.approx(state.scale / 0.5)
    return state.scale


def test_the_scale_falls_after_an_overshoot_and_spares_an_earlier_runs_work():
    assert scale_after(0.04) == pytest.approx(0.5 * math.exp(-0.12))
    assert scale_after(-0.04) == pytest.approx(0.5 * math.exp(0.12))
    assert scale_after(1e6) == pytest.approx(0.5 * math.exp(-0.24))
    assert scale_after(0.04, learns=False) == 0.5


def test_the_scale_rises_no_further_once_rows_repeat():
    state = FactorState()
    for scale, limit in [(0.2, 1.0), (0.3, 1.0), (0.4, 0.4), (0.1, 0.4)]:
        state.scale = scale
        limit_scale(state, [Gradients(torch.tensor(1.0), rows=16)], train_rows=32)
        assert state.largest_scale == limit


def test_a_step_with_few_terms_halves_the_rate():
    for terms, pace in [(16, 0.5), (192, 0.75), (4000, 1.0)]:
        state = FactorState()
        start_scale(state, [], [Gradients(torch.tensor(1.0), terms=terms)])
        assert FactorUpdate(state, ProbeConfig(), [], 2.0).rate == 2 * pace
