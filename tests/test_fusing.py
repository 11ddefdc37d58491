import copy
import pickle

import pytest
import torch
from tiny import tiny_batch, tiny_model

from hf_quzo.modeling.fusing import fuse
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.randomness import Stream

pytestmark = pytest.mark.skipif(not cpu.variants(), reason="needs the kernels")
SMALL_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
STEPS = ("normalise", "gate", "rotate")


def logits_and_gradients(model):
    output = model(**tiny_batch())
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("llama", {}, STEPS),
        ("qwen3", SMALL_HEADS, STEPS),
        ("llama", {"hidden_act": "gelu", "head_dim": 12}, ["normalise"]),
        ("gemma3_text", SMALL_HEADS, ["rotate"]),
        ("cohere", {}, ["gate"]),  # whose rotation pairs neighbours
        ("gpt2", {}, []),
    ],
)
def test_just_what_is_llamas_is_fused_and_outputs_and_gradients_stay(name, options, steps, monkeypatch):
    model = tiny_model(name, **options)
    for parameter in model.parameters():
        parameter.data += 0.1 * Stream().normal(parameter.shape)
    expected = logits_and_gradients(model)
    ran = set()
    run = cpu.run
    monkeypatch.setattr(cpu, "run", lambda step, job: (ran.add(step), run(step, job)))
    fuse(model)
    found = logits_and_gradients(model)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert ran == {*steps, *(f"{step}_backward" for step in steps)}
    with torch.no_grad():
        assert torch.equal(model(**tiny_batch()).logits, found[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights_in_its_own_type(duplicate):
    model = tiny_model()
    fuse(model)
    ids = tiny_batch()["input_ids"]
    assert torch.equal(duplicate(model).bfloat16()(ids).logits, tiny_model().bfloat16()(ids).logits)
