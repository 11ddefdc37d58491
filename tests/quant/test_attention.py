"""The attention kernel, against torch in double precision."""

import pytest
import torch

from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.kernels.attention import Sequences, attend
from hf_quzo.quant.randomness import Stream

# The second starts as the first does, and the third is a part of it, with no query of its own.
ROWS = [torch.arange(150), torch.cat([torch.arange(70), torch.arange(150, 155)]), torch.arange(9), torch.tensor([155])]
QUERIES = [150, 5, 0, 1]
SCALE = 0.3


@pytest.fixture(params=cpu.lanes(), autouse=True)
def each_width(request, monkeypatch):
    monkeypatch.setattr(cpu, "lanes", lambda: [request.param])


def operands(group, size):
    counts = {"query": 2 * group, "key": 2, "value": 2}
    return [Stream(name).normal((heads, 156, size)).transpose(0, 1).requires_grad_() for name, heads in counts.items()]


def sequences(is_causal=True):
    return Sequences.of(torch.cat(ROWS), torch.tensor(list(map(len, ROWS))), torch.tensor(QUERIES), is_causal)


def reference(query, key, value, is_causal, window):
    outputs = []
    for row, count in zip(ROWS, QUERIES, strict=True):
        distances = torch.arange(len(row))[:, None] - torch.arange(len(row))
        mask = (distances >= 0) & (distances < (window or len(row))) if is_causal else None
        heads = (part[row].transpose(0, 1).double() for part in (query, key, value))
        output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=SCALE, enable_gqa=True)
        outputs.append(output.transpose(0, 1)[len(row) - count :])
    return torch.cat(outputs).float()


@pytest.mark.parametrize(("group", "size"), [(1, 64), (3, 20)])
@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (True, 3), (True, 77), (False, None)])
@pytest.mark.parametrize("every", [1, 31])
def test_outputs_and_gradients_are_torchs(group, size, is_causal, window, every):
    given = operands(group, size)
    ours = attend(*given, sequences(is_causal), SCALE, window)
    expected = reference(*given, is_causal, window)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-5)
    gradient = torch.zeros_like(ours)
    gradient[::every, :, 1:] = Stream().normal(ours.shape)[::every, :, 1:]
    both = [torch.autograd.grad(output, given, gradient) for output in (ours, expected)]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


def test_a_result_does_not_depend_on_the_other_queries_or_the_threads():
    query, key, value = operands(3, 20)
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        whole = attend(query, key, value, sequences(), SCALE, None)
    finally:
        torch.set_num_threads(threads)
    for count in (1, 7):
        last_few = Sequences.of(ROWS[0], torch.tensor([150]), torch.tensor([count]))
        assert torch.equal(
            attend(query[150 - count : 150], key, value, last_few, SCALE, None), whole[150 - count : 150]
        )


def test_extreme_scores_stay_finite_and_a_nan_comes_through():
    query, key, value = (part.detach() for part in operands(1, 64))
    assert attend(query * 1e6, key, value, sequences(), SCALE, None).isfinite().all()
    key[152, 0, 3] = torch.nan
    is_nan = attend(query, key, value, sequences(), SCALE, None).isnan().any(2)
    assert is_nan.nonzero().tolist() == [[152, 0], [153, 0], [154, 0]]


@pytest.mark.parametrize("size", [20, 64])
@torch.no_grad()
def test_keys_and_values_in_half_precision_are_read_exactly(size):
    query, *stored = operands(1, size)
    halves = [part.half() for part in stored]
    expected = attend(query, *(part.float() for part in halves), sequences(), SCALE, None)
    assert torch.equal(attend(query, *halves, sequences(), SCALE, None), expected)
