import copy
import shutil

import pytest
import torch
from processes import ROOT
from runs import gain, logged, rows, same, trained, trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import load_model, quantize
from hf_quzo.estimators import QRGE2, Dense, QuickQRGE2, Settings, Step, Unsupported
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.estimators.qrge.block_cache import FrozenBlockCache, can_cache
from hf_quzo.estimators.qrge.per_row import PerRowQRGE2
from hf_quzo.estimators.qrge.subspace import SubspaceQRGE2
from hf_quzo.quant import quantized_layers
from hf_quzo.training.losses import IGNORED, lm_row_losses, lm_targets
from hf_quzo.training.optimizer import QuZOOptimizer


def ready(kind=QuickQRGE2, by_row=True, **settings):
    """The rule that is chosen on a first batch, for the upper two of four blocks."""
    model, batch = quantize(tiny_model(layers=4, width=32)).requires_grad_(False), tiny_batch(length=4)
    batch["labels"] = (batch["labels"] % 2).where(batch["labels"] != IGNORED, IGNORED)
    targets = lm_targets(model, batch)

    def losses():
        return lm_row_losses(model, batch, targets, None)

    loss = BatchLoss(lambda: losses().sum(), targets != IGNORED, losses if by_row else None)
    estimator = kind()
    estimator.attach(model, Settings(**settings))
    assert estimator.check(loss, Step(0, 0)) or estimator.conclude()
    estimator.adopt(estimator.state_dict())
    return model, estimator.rule, loss


def true_gradients(estimator, loss):
    """By backprop, with respect to the coordinates in which the estimator measures."""
    state, coordinates = estimator.rule_state, []

    def changed(target, coordinate):
        right = state.inputs[target.name]["directions"] * estimator._whitening(target)[:, None]
        return lambda _layer, x, y: y + x[0] @ right.T @ coordinate.T @ state.outputs

    hooks = []
    for target in estimator.targets:
        coordinates.append(torch.zeros(len(state.outputs), target.shape[1], requires_grad=True))
        hooks.append(target.module.register_forward_hook(changed(target, coordinates[-1])))
    gradients = torch.autograd.grad(loss(), coordinates)
    for hook in hooks:
        hook.remove()
    return torch.stack(gradients)


class OneRounding(QuickQRGE2):
    def direction(self, stream, shape, for_update):
        return super().direction(stream, shape, False)


@pytest.mark.parametrize(
    ("kind", "bits", "weight", "stretch"), [(QuickQRGE2, 3, 0, 1), (QuickQRGE2, 3, 2, 1), (OneRounding, 2, 0, 3.45)]
)
def test_two_roundings_give_the_true_gradient_whatever_the_control_variate(kind, bits, weight, stretch, monkeypatch):
    monkeypatch.setattr("hf_quzo.estimators.qrge.activation_stats.MAX_OUTPUTS", 1)
    few_unknowns = {"pending_rank": 2, "num_perturbations": 300, "perturbation_scale": 1e-5}
    _, estimator, loss = ready(kind, perturbation_bits=bits, **few_unknowns)
    estimator._control_weights = lambda: torch.full((4,), float(weight))
    true, estimate = true_gradients(estimator, loss), torch.stack(estimator.measure(loss, Step(0, 0)).gradients)
    assert float((estimate * true).sum() / true.square().sum()) == pytest.approx(stretch, rel=0.2)
    assert (estimate / stretch - true).norm() < 0.4 * true.norm()


def test_the_control_variate_lowers_the_noise():
    _, estimator, loss = ready()
    true, errors = true_gradients(estimator, loss), []
    for step in (Step(0, index) for index in range(40)):
        measured = estimator.measure(loss, step)
        errors.append(float((torch.stack(measured.gradients) - true).square().sum()))
        list(estimator.updates([measured], step, 1e-3))
    estimator._control_weights = lambda: torch.zeros(4)
    unaided = [torch.stack(estimator.measure(loss, Step(0, index)).gradients) - true for index in range(20, 40)]
    assert sum(errors[20:]) < 0.8 * float(torch.stack(unaided).square().sum())


def test_curvature_adds_no_noise_where_the_control_variate_is_exact():
    _, estimator, loss = ready()
    estimator.targets, estimator._control_weights = estimator.targets[-1:], lambda: torch.ones(1)
    true, estimate = true_gradients(estimator, loss), torch.stack(estimator.measure(loss, Step(0, 0)).gradients)
    assert (estimate - true).norm() < 0.03 * true.norm()


@pytest.mark.parametrize("by_row", [True, False])
def test_only_upper_blocks_are_tuned_and_the_lower_ones_run_once_for_all_passes(by_row):
    model, estimator, loss = ready(by_row=by_row, num_perturbations=2)
    assert [target.name.split(".")[2] for target in estimator.targets] == ["2", "2", "3", "3"]
    assert estimator.algorithm == ("qrge2_per_row" if by_row else "qrge2_subspace")
    calls = []
    for index, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, index=index: calls.append(index))
    shared = estimator.measure(loss, Step(0, 0))
    assert calls == [0, 1, *[2, 3] * 4]
    estimator.rule_state.shares_lower_pass = False
    assert torch.equal(estimator.measure(loss, Step(0, 0)).loss, shared.loss)


@pytest.mark.parametrize("by_row", [True, False])
def test_no_graph_is_built_in_the_blocks(by_row):
    model, estimator, loss = ready(by_row=by_row)
    in_graph = []
    for layer in quantized_layers(model.model.layers).values():
        layer.register_forward_hook(lambda _layer, _inputs, output: in_graph.append(output.requires_grad))
    for index in range(2):
        step = Step(0, index)
        for target, change in estimator.updates([estimator.measure(loss, step)], step, 1e-3):
            target.add(change, step.stream("rounding"))
    assert in_graph
    assert not any(in_graph)


class WithoutNoise(PerRowQRGE2):
    """A row's directions depend on its micro-batch, so only the control variate can be the same in two runs."""

    def direction(self, stream, shape, for_update):
        return Dense(torch.zeros(shape))

    def _control_weights(self):
        return torch.ones(len(self.targets))


@pytest.mark.parametrize("kind", [WithoutNoise, SubspaceQRGE2])
def test_micro_batches_teach_as_well_as_whole_ones_in_one_subspace(kind, tmp_path):
    run = {"max_steps": 8, "activations": "float"}
    whole = trainer_for(tmp_path, estimator=kind(), **run)
    state = copy.deepcopy(whole.choose_estimator().state_dict())
    wanted = gain(whole)
    parts = trainer_for(tmp_path, estimator=kind(), per_device_train_batch_size=4, gradient_accumulation_steps=4, **run)
    parts.choose_estimator().adopt(state)
    assert wanted > 0.01
    assert gain(parts) == pytest.approx(wanted, rel=0.02)


def test_a_pass_is_not_shared_with_a_loss_that_needs_more_of_it():
    model, batch = quantize(tiny_model(layers=4)), tiny_batch()
    lower = list(model.model.layers[:2])
    assert can_cache(lower, lambda: model(**batch).loss)
    assert not can_cache(lower, lambda: model(**batch, output_hidden_states=True).hidden_states[1].sum())

    def generated():
        return model.generate(batch["input_ids"][:1], max_new_tokens=3, do_sample=False)

    shared = FrozenBlockCache(lower)
    assert torch.equal(shared.run(generated), shared.run(generated))


def test_rows_that_do_not_add_up_to_the_loss_are_not_used():
    model, _, loss = ready()
    estimator = QuickQRGE2()
    estimator.attach(model, Settings())
    estimator.check(BatchLoss(lambda: 2 * loss(), loss.scored, loss.by_row), Step(0, 0))
    assert estimator.conclude()
    assert estimator.algorithm == "qrge2_subspace"


@pytest.mark.parametrize("arch", ["llama", "gpt2", "roberta"])
def test_it_learns_far_more_than_the_papers_rule_in_as_many_steps(arch, tmp_path):
    run = {"estimator": "qrge2", "max_steps": 40}
    quick, papers = (gain(trainer_for(tmp_path, arch, **run, pending_rank=rank)) for rank in (None, 0))
    assert quick > max(2 * papers, 0.7)


def test_a_batch_without_labels_does_no_harm(tmp_path):
    data = [row | {"labels": [-100] * len(row["labels"])} for row in rows(count=16)] + rows()
    sequential = {"with_": {"train_dataset": data}, "train_sampling_strategy": "sequential"}
    assert gain(trainer_for(tmp_path, estimator="qrge2", max_steps=12, **sequential)) > 0.1


def test_rank_zero_is_the_papers_rule(tmp_path):
    by_name, by_class = (trained(tmp_path, estimator=rule, pending_rank=0) for rule in ("qrge2", QRGE2()))
    assert same(by_name.model, by_class.model)
    assert by_name.estimator.algorithm == by_class.estimator.algorithm == "qrge2_paper"
    assert [target.name for target in by_name.estimator.targets] == list(quantized_layers(by_name.model))


def test_without_normalizing_a_step_is_the_rate_times_the_slope():
    model, batch, estimator, step = quantize(tiny_model()), tiny_batch(), QRGE2(normalized=False), Step(0, 0)
    estimator.attach(model, Settings(pending_rank=0))
    measured = estimator.measure(lambda: model(**batch).loss, step)
    target, change = next(estimator.updates([measured], step, 1e-4))
    direction = estimator.direction(step.stream(0, target.name), target.shape, for_update=True)
    torch.testing.assert_close(change.rows(), -1e-4 * measured.slopes * direction.rows(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_checkpoint_of_the_rule_with_one_direction_goes_on_under_that_rule(weights, tmp_path):
    saving = {"weights": weights, "save_strategy": "steps", "save_steps": 3}
    unbroken = trained(tmp_path / "a", estimator=QRGE2(), **saving)
    resumed = trainer_for(tmp_path / "b", estimator="qrge2", **saving)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert same(unbroken.model, resumed.model)


@pytest.mark.parametrize("name", ["qrge2_paper", "qrge2_subspace", "qrge2_per_row"])
def test_each_form_runs_and_resumes_under_its_own_name(name, tmp_path):
    run = {"estimator": name, "weights": "int4", "save_strategy": "steps", "save_steps": 3}
    unbroken = trained(tmp_path / "a", **run)
    assert unbroken.estimator.algorithm == name
    assert not same(unbroken.model, quantize(tiny_model(), "int4"))
    resumed = trainer_for(tmp_path / "b", **run)
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert same(unbroken.model, resumed.model)


def test_a_form_that_does_not_suit_is_refused(tmp_path):
    with pytest.raises(Unsupported, match=r"pending_rank above 0\. Set estimator='qrge2'"):
        trainer_for(tmp_path, estimator="qrge2_subspace", pending_rank=0)
    own_loss = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()}
    with pytest.raises(Unsupported, match=r"row by row\. Set estimator='qrge2'"):
        trained(tmp_path, estimator="qrge2_per_row", with_=own_loss)


@pytest.mark.parametrize("base", [QRGE2, QuickQRGE2])
def test_a_subclass_keeps_its_own_state_in_a_dict(base, tmp_path):
    class Counting(base):
        def updates(self, measurements, step, learning_rate):
            self.state["steps"] = self.state.get("steps", 0) + 1
            return super().updates(measurements, step, learning_rate)

    trained(tmp_path / "a", estimator=Counting(), save_strategy="steps", save_steps=3)
    resumed = trainer_for(tmp_path / "b", estimator=Counting())
    resumed.train(str(tmp_path / "a/checkpoint-3"))
    assert resumed.estimator.state == {"steps": 6}


# The losses of the steps after the checkpoint.
STORED = {"released": ("qrge2_paper", [5.3715, 5.3443, 5.1883]), "by_row": ("qrge2_per_row", [5.3589, 5.3127, 5.1591])}


@pytest.mark.parametrize("version", STORED)
def test_a_stored_checkpoint_resumes(version, tmp_path, monkeypatch):
    algorithm, next_losses = STORED[version]
    checkpoint = shutil.copytree(ROOT / "tests/stored/qrge2" / version, tmp_path / "checkpoint-3")
    saved = torch.load(checkpoint / "optimizer.pt", weights_only=True)["quzo"]["estimator"]["state"]
    states = []
    begin_step = QuZOOptimizer.begin_step

    def note_state(optimizer, *arguments):
        states.append(optimizer.estimator.state_dict())
        begin_step(optimizer, *arguments)

    monkeypatch.setattr(QuZOOptimizer, "begin_step", note_state)
    trainer = trainer_for(tmp_path, model=load_model(ROOT / "tests/stored/v1/model"), estimator="qrge2", max_steps=8)
    trainer.train(str(checkpoint))
    assert trainer.estimator.algorithm == algorithm
    torch.testing.assert_close(states[0], saved, rtol=0, atol=0)
    assert logged(trainer, "loss")[3:6] == pytest.approx(next_losses, abs=3e-3)
