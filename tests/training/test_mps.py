"""Without a Mac, a mode follows which tensors would lie on Apple's MPS, and refuses what that refuses."""

import pytest
import torch
from runs import trainer_for
from tiny import save_tiny
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hf_quzo import load_model

MISSING = {"linalg_eigh", "linalg_qr", "linalg_svd", "cholesky_solve", "cholesky_inverse"}


class LikeMPS(TorchFunctionMode):
    """Whatever is computed from an embedding is on the device, until `.cpu()` copies it."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
        if name == "cpu":
            return result.clone()
        if name == "embedding" or any(getattr(part, "on_mps", False) for part in tree_leaves((args, kwargs))):
            assert name not in MISSING, f"MPS has no {name}"
            for part in (part for part in tree_leaves(result) if isinstance(part, torch.Tensor)):
                assert part.dtype != torch.float64, f"MPS has no float64, which {name} asks for"
                part.on_mps = True
        return result


def test_the_mode_refuses_float64_on_the_device_only():
    with LikeMPS():
        hidden = torch.nn.Embedding(2, 2)(torch.tensor([0])) * 2
        hidden.cpu().double()
        with pytest.raises(AssertionError, match="float64"):
            hidden.double()


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("estimator", ["probe", "qrge2"])
def test_loading_and_tuning_ask_for_nothing_that_mps_lacks(estimator, weights, tmp_path):
    base = save_tiny("llama", tmp_path / "base")
    with LikeMPS():
        model = load_model(base, weights, calibration=[list(range(5, 60))])
        assert trainer_for(tmp_path, model=model, estimator=estimator, max_steps=3).train().global_step == 3
