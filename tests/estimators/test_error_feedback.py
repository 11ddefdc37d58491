import pytest
import torch
from runs import same, trained, trainer_for
from torch import nn

from hf_quzo import quantize
from hf_quzo.estimators import QRGE2, Dense, Settings, Step
from hf_quzo.estimators.qrge.residuals import ResidualTarget
from hf_quzo.estimators.targets import CodesTarget
from hf_quzo.quant.randomness import Stream


def layer_on(weights):
    torch.manual_seed(0)
    return quantize(nn.Sequential(nn.Linear(128, 16, bias=False)), weights, activations="float").requires_grad_(False)


def share_learnt(weights, estimator, steps=300):
    """A layer must change its outputs on two inputs, and keep them on the others."""
    model = layer_on(weights)
    x = torch.randn(18, 128)
    wanted = model(x)
    wanted[:2] += torch.randn(2, 16) * 2

    def loss():
        return (model(x) - wanted).square().mean()

    before = loss()
    estimator.attach(model, Settings(pending_rank=0))
    for index in range(steps):
        step = Step(0, index)
        for target, change in estimator.updates([estimator.measure(loss, step)], step, 5e-4):
            target.add(change, step.stream("rounding"))
    return float(1 - loss() / before)


def test_int4_gains_nearly_what_int8_does_and_far_more_than_under_the_exact_rule():
    on_int8 = share_learnt("int8", QRGE2(normalized=False))
    assert on_int8 > 0.1
    assert share_learnt("int4", QRGE2(normalized=False, error_feedback=True)) > 0.8 * on_int8
    assert share_learnt("int4", QRGE2(normalized=False)) < 0.3 * on_int8


@pytest.mark.parametrize("weights", ["int4", "int2", "float8"])
def test_tiny_steps_add_up_without_bias_and_steps_back_undo_them(weights):
    layer = layer_on(weights)[0]
    start = layer.dequantize()
    target = ResidualTarget(CodesTarget("layer", layer), {})
    is_inside = start.abs() < 0.04  # where no code is clamped
    for index in range(100):
        target.add(Dense(torch.ones(target.shape), 1e-4), Stream(index))
    assert float((layer.dequantize() - start)[is_inside].mean()) == pytest.approx(0.01, rel=0.15)
    for index in range(100, 200):
        target.add(Dense(torch.ones(target.shape), -1e-4), Stream(index))
    assert (layer.dequantize() != start)[is_inside].float().mean() < (0.5 if weights == "float8" else 0.05)


def test_errors_are_carried_by_default_and_a_checkpoint_goes_on_rounding_as_it_began(tmp_path):
    run = {"weights": "int4", "pending_rank": 0, "save_strategy": "steps", "save_steps": 3, "max_steps": 4}
    models = []
    for name, rule in {"carried": "qrge2", "exact": QRGE2(error_feedback=False)}.items():
        unbroken = trained(tmp_path / name, estimator=rule, **run)
        resumed = trainer_for(tmp_path / "resumed", estimator="qrge2", **run)
        resumed.train(str(tmp_path / name / "checkpoint-3"))
        assert same(unbroken.model, resumed.model)
        models.append(unbroken.model)
    assert not same(*models)
