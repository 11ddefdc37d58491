"""What saves time or memory in a step leaves its result as it was."""

import peft
import pytest
import torch
from runs import logged, rows, same, trained, trainer_for
from tiny import tiny_batch, tiny_model

from hf_quzo import quantize
from hf_quzo.estimators import Backprop, Probe, ProbeConfig, Settings, Step
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.estimators.factors.whitening import principal_components
from hf_quzo.modeling import lower_states, mlps
from hf_quzo.modeling import rows as grouping
from hf_quzo.quant.randomness import Stream
from hf_quzo.training.losses import lm_partial_losses, lm_targets, sparse_lm_loss


def measured(kind, model, loss):
    estimator = kind(ProbeConfig(depth=1.0))
    estimator.attach(model.requires_grad_(False), Settings())
    return estimator.measure(loss, Step(0, 0))


def assert_same_gradients(found, expected):
    assert float(found.loss) == pytest.approx(float(expected.loss), rel=1e-4)
    assert found.left.keys() == expected.left.keys()
    for name, gradient in expected.left.items():
        assert (found.left[name] - gradient).norm() < 0.02 * gradient.norm()


def tokens_seen_by(layer):
    counts = []
    layer.register_forward_pre_hook(lambda _, arguments: counts.append(arguments[0].shape[:-1].numel()))
    return counts


@pytest.mark.parametrize("kind", [Probe, Backprop])
@pytest.mark.parametrize("arch", ["llama", "gpt2"])
def test_an_mlp_in_chunks_gives_the_same_gradient(kind, arch, monkeypatch):
    model = quantize(tiny_model(arch, layers=3), activations="float")
    batch = tiny_batch(arch)
    whole = measured(kind, model, lambda: sparse_lm_loss(model, batch, None))
    monkeypatch.setattr(mlps, "CHUNK", 5)
    blocks = model.transformer.h if arch == "gpt2" else model.model.layers
    counts = tokens_seen_by(next(blocks[2].mlp.children()))
    assert_same_gradients(measured(kind, model, lambda: sparse_lm_loss(model, batch, None)), whole)
    assert max(counts) == 5


@pytest.mark.parametrize("kind", [Probe, Backprop])
def test_a_batch_in_parts_gives_the_same_gradient(kind, monkeypatch):
    model = quantize(tiny_model(layers=3), activations="float")
    batch = tiny_batch()
    whole = measured(kind, model, lambda: sparse_lm_loss(model, batch, None))
    monkeypatch.setattr(grouping, "TOKENS_AT_ONCE", 1)
    parts = lm_partial_losses(model, batch, lm_targets(model, batch), None)
    assert len(parts) == len(batch["input_ids"])
    in_parts = measured(kind, model, BatchLoss(lambda: 1 / 0, parts=parts))
    assert_same_gradients(in_parts, whole)
    assert in_parts.inputs.keys() == whole.inputs.keys()


def test_groups_go_by_the_tokens_that_rows_do_not_share():
    model = tiny_model()
    assert grouping.row_groups([[n] * 500 for n in range(3)] + [[9] * 3000], model) == [[3], [0, 1], [2]]
    assert grouping.row_groups([2000 * [7] + 100 * [n] for n in range(16)], model) == [list(range(16))]


@pytest.mark.parametrize("arch", ["llama", "gpt2", "bert"])
def test_frozen_blocks_run_once_for_each_row_and_the_run_is_the_same(arch, tmp_path, monkeypatch):
    def run():
        model = quantize(tiny_model(arch, layers=4), activations="float")
        data = {"train_dataset": rows(arch, 32), "peft_config": peft.LoraConfig(target_modules="all-linear")}
        trainer = trainer_for(tmp_path, arch, model, with_=data, max_steps=6)
        trainer.choose_estimator()
        counts = tokens_seen_by(trainer.estimator.blocks[0].get_submodule("output.dense" if arch == "bert" else "mlp"))
        trainer.train()
        return logged(trainer, "loss"), len(counts)

    losses, passes = run()
    monkeypatch.setattr(lower_states, "MOST_BYTES", 0)
    whole_losses, whole_passes = run()
    assert (passes, whole_passes) == (2, 6)
    assert losses == pytest.approx(whole_losses, abs=2e-3)
    assert not list(tmp_path.iterdir())


def test_a_run_that_resumes_in_a_later_epoch_gets_the_same_lower_states(tmp_path):
    def settings():
        model = quantize(tiny_model(layers=4), activations="float")
        return {"model": model, "save_strategy": "steps", "save_steps": 6, "max_steps": 9}

    unbroken = trained(tmp_path / "a", **settings())
    again = trainer_for(tmp_path / "b", **settings())
    again.train(str(tmp_path / "a/checkpoint-6"))
    assert logged(again, "loss") == logged(unbroken, "loss")
    assert same(unbroken.model, again.model)


def test_the_strongest_components_are_found_beside_a_huge_outlier():
    x = Stream("rows").normal((300, 64)) / torch.arange(1, 65)
    x[200, 63] = 1e4
    variances = principal_components(x, 32).square().sum(1).flip(0)
    exact = torch.linalg.svdvals(x.double()).square().float()
    torch.testing.assert_close(variances[:16], exact[:16], rtol=0.02, atol=0)
