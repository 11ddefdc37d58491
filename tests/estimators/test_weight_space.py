import pytest
import torch
from runs import same, snapshot
from tiny import tiny_batch, tiny_model
from torch import nn

from hf_quzo import quantize
from hf_quzo.estimators import ESTIMATORS, Settings, Step
from hf_quzo.estimators.qrge.directions import rounding_tables
from hf_quzo.estimators.targets import store
from hf_quzo.quant.randomness import Stream


def mean_estimate(name, bits, queries=6000):
    """An estimator's mean and the true gradient, over both layers of a small network."""
    torch.manual_seed(0)
    model = quantize(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2))).requires_grad_(False)
    x, y = torch.randn(32, 3), torch.randint(2, (32,))
    weights = [model[index].dequantize().requires_grad_() for index in (0, 2)]
    logits = torch.tanh(x @ weights[0].T + model[0].bias) @ weights[1].T + model[2].bias
    true = torch.autograd.grad(nn.functional.cross_entropy(logits, y), weights)
    estimator, step = ESTIMATORS[name](), Step(0, 0)
    estimator.attach(model, Settings(perturbation_scale=1e-3, perturbation_bits=bits, num_perturbations=queries))
    slopes = estimator.measure(lambda: nn.functional.cross_entropy(model(x), y), step)["slopes"].tolist()
    estimate = [estimator.gradient(target, slopes, step).rows() for target in estimator.targets]
    return (torch.cat([part.flatten() for part in parts]) for parts in (estimate, true))


@pytest.mark.parametrize(("name", "bits"), [("qrge2_paper", 2), ("qrge2_paper", 4), ("mezo", None)])
def test_the_mean_estimate_is_the_true_gradient(name, bits):
    estimate, true = mean_estimate(name, bits)
    assert float(estimate @ true / true.square().sum()) == pytest.approx(1, abs=0.12)
    assert (estimate - true).norm() < 0.25 * true.norm()


def test_one_rounding_makes_the_estimate_too_long_at_two_bits():
    estimate, true = mean_estimate("qrge1", 2, queries=1500)
    assert float(estimate @ true / true.square().sum()) > 2.5


@pytest.mark.parametrize("bits", range(2, 9))
def test_directions_fit_their_bits_and_their_two_roundings_multiply_to_one(bits):
    tables, scale = rounding_tables(bits, torch.device("cpu"))
    first, second = tables.double() * scale
    assert tables.abs().max() == 2 ** (bits - 1) - 1
    assert float(first.mean()) == pytest.approx(0, abs=1e-9)
    assert float((first * second).mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("name", sorted(ESTIMATORS.keys() - {"qrge2_per_row"}))  # which needs each row's loss
def test_measuring_never_writes_to_the_model_even_when_the_loss_fails(name, weights):
    model, batch, calls = quantize(tiny_model(), weights).requires_grad_(False), tiny_batch(), []
    estimator, before, clean = ESTIMATORS[name](), snapshot(model), model(**batch).loss
    estimator.attach(model, Settings())
    failing_call = None

    def loss():
        value = model(**batch).loss
        calls.append(same(before, model))
        if len(calls) == failing_call:
            raise ZeroDivisionError
        return value

    estimator.measure(loss, Step(0, 0))
    failing_call = 2 * len(calls)  # the last of the next measurement
    with pytest.raises(ZeroDivisionError):
        estimator.measure(loss, Step(0, 1))
    assert all(calls)
    assert torch.equal(model(**batch).loss, clean)


def test_slopes_survive_int8_activations():
    slopes, batch = [], tiny_batch()
    for activations in ("float", "int8"):
        model, estimator = quantize(tiny_model(), activations=activations), ESTIMATORS["qrge2"]()
        estimator.attach(model, Settings(num_perturbations=24))
        slopes.append(estimator.measure(lambda model=model: model(**batch).loss, Step(0, 0))["slopes"])
    assert torch.cosine_similarity(*slopes, dim=0) > 0.8


def test_a_flat_loss_changes_nothing_and_is_reported(caplog):
    estimator = ESTIMATORS["qrge2"]()
    estimator.attach(quantize(tiny_model()), Settings())
    for index in range(10):
        step = Step(0, index)
        assert not list(estimator.updates([estimator.measure(lambda: torch.tensor(0.5), step)], step, 1e-3))
    assert "Raise perturbation_scale" in caplog.text


def test_half_precision_parameters_take_steps_below_their_spacing():
    parameter = nn.Parameter(torch.ones(20_000, dtype=torch.bfloat16))
    store(parameter, torch.full((20_000,), 1.001), Stream())
    assert float(parameter.detach().double().mean()) == pytest.approx(1.001, abs=1e-4)
