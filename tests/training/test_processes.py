import sys
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from processes import free_port, run_python
from runs import codes, gain, logged, same, trained, trainer_for
from tiny import logits_of, tiny_model

from hf_quzo import load_model, quantize
from hf_quzo.modeling.adapters import fingerprint

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_two_gloo_ranks_stay_identical_and_learn_as_one_process_does(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_python(*launch, Path(__file__).with_name("two_ranks.py"), cwd=tmp_path, GLOO_SOCKET_IFNAME=loopback)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert "hold different weights" in first.pop("drift")
    for name in first:
        assert same(first[name]["state"], second[name]["state"]), name
    assert same(first["unbroken"]["state"], first["resumed"]["state"])

    alone, together = trained(tmp_path, estimator="qrge2", pending_rank=0), quantize(tiny_model())
    start = codes(together)
    together.load_state_dict(first["qrge2"]["state"])
    assert first["qrge2"]["sent"] == 2  # the loss and one slope
    assert first["qrge2"]["losses"] == pytest.approx(logged(alone, "loss"), rel=1e-3)
    assert (codes(together) != codes(alone.model)).sum() < 0.01 * (codes(alone.model) != start).sum()
    assert first["probe"]["losses"][-1] == pytest.approx(logged(trained(tmp_path, max_steps=15), "loss")[-1], rel=0.2)


def split(model, first, second):
    places = {"model.embed_tokens": first, "model.rotary_emb": first, "model.layers.0": first, "lm_head": first}
    return dispatch_model(model, places | {"model.layers.1": second, "model.norm": second}, force_hooks=True)


@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_the_hooks_of_a_device_map_change_nothing(estimator, tmp_path):
    hooked = trained(tmp_path, model=quantize(split(tiny_model(), "cpu", "cpu")), estimator=estimator)
    assert same(hooked.model, trained(tmp_path, estimator=estimator).model)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_a_model_split_over_two_gpus_trains(estimator, tmp_path):
    model = quantize(split(tiny_model(), 0, 1))
    assert gain(trainer_for(tmp_path, model=model, estimator=estimator, use_cpu=False, max_steps=60)) > 0.1


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights", ["int8", "int4", "float8"])
@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_training_on_cuda_learns_and_reloads_exactly(estimator, weights, dtype, tmp_path):
    model = quantize(tiny_model().to(dtype), weights)
    trainer = trainer_for(tmp_path, model=model, estimator=estimator, use_cpu=False, max_steps=60)
    assert gain(trainer) > 0.1
    trainer.save_model()
    assert torch.equal(logits_of(load_model(tmp_path)), logits_of(trainer.model.cpu()))


@needs_cuda
@pytest.mark.parametrize("weights", ["int8", "int4", "int2", "float8"])
def test_cuda_quantizes_to_the_codes_that_a_cpu_does(weights):
    assert fingerprint(quantize(tiny_model().cuda(), weights)) == fingerprint(quantize(tiny_model(), weights))
