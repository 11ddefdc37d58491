import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.layouts.base import add_to_codes
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.pending import round_pending, truncated_sum
from hf_quzo.quant.randomness import Stream


def some_codes(grid, shape=(8, 64)):
    return Codes.from_float(Stream("weight").normal(shape), GRIDS[grid])


def inner(codes):
    """The weights that are more than a step from either end of the grid."""
    levels = codes.read(slice(0, codes.shape[0])).view(codes.shape)
    grid = codes.grid
    return (
        levels.abs() < 400 if grid.name == "float8" else (levels > grid.low) & (levels < grid.high - (grid.bits == 8))
    )


@pytest.mark.parametrize("grid", GRIDS)
def test_rounding_is_unbiased_on_every_grid(grid):
    start = some_codes(grid)
    spacing = float(start.scale.min()) * (16 if grid == "float8" else 1)
    change = (Stream("change").uniform(start.shape) - 0.5) * 0.6 * spacing
    total = 0
    draws = 1500
    for draw in range(draws):
        codes = some_codes(grid)
        add_to_codes(codes, lambda rows: change[rows].clone(), Stream(draw))
        total = total + codes.dequantize() - start.dequantize()
    found = (total / draws)[inner(start)]
    wanted = change[inner(start)]
    assert float(found @ wanted / wanted.square().sum()) == pytest.approx(1, abs=0.02)  # nearest would give about 0
    assert abs(float((found - wanted).mean())) < 0.003 * spacing


@pytest.mark.parametrize("grid", GRIDS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(rows=st.integers(1, 9), columns=st.sampled_from([3, 32, 96, 132, 256]), seed=st.integers(0, 99))
def test_no_change_moves_no_code(grid, rows, columns, seed):
    codes = some_codes(grid, (rows, columns))
    before = codes.dequantize()
    stats = add_to_codes(codes, lambda tile: torch.zeros(rows, columns)[tile], Stream(seed))
    assert torch.equal(codes.dequantize(), before)
    assert (stats.changed, stats.clamped) == (0, 0)


@pytest.mark.parametrize("grid", GRIDS)
def test_codes_stop_at_the_end_of_their_range_and_are_counted(grid):
    codes = some_codes(grid)
    stats = add_to_codes(codes, lambda rows: torch.full(codes.shape, 1e3)[rows], Stream())
    assert (codes.read(slice(0, 8)) == codes.grid.high).all()
    assert stats.clamped == 8 * 64


@pytest.mark.skipif(not cpu.variants(), reason="the CPU kernel is not built")
def test_the_fused_update_gives_the_same_codes_as_torch(monkeypatch):
    change = Stream("change").normal((300, 1001)) * 0.5
    results = []
    for variants in (cpu.variants, tuple):
        monkeypatch.setattr(cpu, "variants", variants)
        codes = some_codes("int8", (300, 1001))
        results.append((add_to_codes(codes, lambda rows: change[rows].clone(), Stream(1)), codes.data.tolist()))
    assert results[0] == results[1]
    assert results[0][0].clamped > 0


@pytest.mark.parametrize("new_rank", [2, 40])
def test_truncation_keeps_a_sum_that_fits(new_rank):
    stream = Stream("factors")
    left = stream.normal((50, 2)) @ stream.normal((2, 6))
    right = stream.normal((6, 70))
    new_left = stream.normal((50, 2)) @ stream.normal((2, new_rank))
    new_right = stream.normal((new_rank, 70))
    kept = truncated_sum(left, right, new_left, new_right)
    assert [tuple(factor.shape) for factor in kept] == [(50, 6), (6, 70)]
    torch.testing.assert_close(kept[0] @ kept[1], left @ right + new_left @ new_right, atol=2e-3, rtol=1e-3)


def rounded_change(inputs, seed):
    layer = QuantLinear(some_codes("int4", (32, 256)), None)
    before = layer.dequantize()
    layer.pending_left = Stream("left").normal((32, 2)) * 0.03
    layer.pending_right = Stream("right").normal((2, 256))
    wanted = layer.dequantize() - before
    round_pending(layer, inputs, Stream(seed))
    assert layer.pending_left is None
    return layer.dequantize() - before, wanted


def test_error_feedback_cancels_errors_on_the_inputs_and_adds_no_bias():
    inputs = Stream("mix").normal((40, 6)) @ Stream("basis").normal((6, 256))
    errors = [float((torch.sub(*rounded_change(sample, 0)) @ inputs.T).norm()) for sample in (None, inputs)]
    assert errors[1] < 0.5 * errors[0]
    mean = sum(rounded_change(inputs, seed)[0] for seed in range(100)) / 100
    wanted = rounded_change(None, 0)[1]
    assert float((mean * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.03)


def test_streams_replay_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    draws = [[s.uniform((9,)), s.normal((9,)), s.signs((9,)).float()] for s in (Stream(1), Stream(1), Stream(2))]
    assert torch.equal(torch.cat(draws[0]), torch.cat(draws[1]))
    assert not torch.equal(torch.cat(draws[0]), torch.cat(draws[2]))
    assert torch.equal(torch.get_rng_state(), state)
