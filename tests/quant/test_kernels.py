import os

import pytest
import torch
from blocks import random_blocks
from tiny import logits_of, tiny_model

from hf_quzo import QuZOError, quantize
from hf_quzo.quant import matmul, quantized_layers
from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.kernels import cpu, select
from hf_quzo.quant.layouts import blocks
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.layouts.quanto import Codes, kernel_for
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.pending import round_pending
from hf_quzo.quant.randomness import Stream


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("grid", ["int8", "int4", "int2"])
@pytest.mark.parametrize("shape", [(1, 1, 32), (5, 33, 96), (7, 70, 576), (16, 37, 256)])
def test_integer_kernels_are_exact_even_at_full_range(variant, grid, shape):
    tokens, outputs, inputs = shape
    weight = Stream("w").normal((outputs, inputs))
    x = Stream("x").normal((tokens, inputs))
    weight[0] = weight[0].sign()
    x[0] = weight[0].sign()
    codes = Codes.from_float(weight, GRIDS[grid])
    rows = torch.arange(0, tokens, 2)
    expected = (matmul.round_activations(x).double() @ codes.dequantize().double().T).float()
    torch.testing.assert_close(cpu.product(variant, x, codes, None), expected, atol=2e-3, rtol=1e-4)
    torch.testing.assert_close(cpu.product(variant, x, codes, rows)[rows], expected[rows], atol=2e-3, rtol=1e-4)


def some_codes(name, shape):
    return Codes.from_float(Stream("w").normal(shape), GRIDS[name]) if name in GRIDS else random_blocks(name, shape)


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("name", ["int8", "int4", "Q4_K", "Q6_K", "Q2_K"])
def test_a_rows_result_does_not_depend_on_the_batch_or_the_threads(variant, name):
    codes = some_codes(name, (70, 1280))
    x = Stream("x").normal((301, 1280))  # more than one band
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        whole = cpu.product(variant, x, codes, None)
    finally:
        torch.set_num_threads(threads)
    expected = matmul.round_activations(x) @ codes.dequantize().T
    torch.testing.assert_close(whole, expected, atol=1e-5 * expected.abs().max(), rtol=0)
    for count in (1, 2, 3, 5, 16):
        assert torch.equal(cpu.product(variant, x[-count:], codes, None), whole[-count:])


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("name", ["int8", "int4", "int2", *BLOCK_GRIDS])
def test_the_transposed_product_has_the_precision_of_8_bits(variant, name):
    codes = some_codes(name, (549, 512))
    y = Stream("y").normal((7, 549)) * 1e-6
    expected = y @ codes.dequantize()
    assert (cpu.product(variant, y, codes, None, transposed=True) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("variant", cpu.variants())
@pytest.mark.parametrize("rank", [3, 72])
@pytest.mark.parametrize("transposed", [False, True])
def test_factors_are_added_in_float(variant, rank, transposed):
    codes = some_codes("int8", (70, 96))
    factors = (Stream("left").normal((70, rank)), Stream("right").normal((rank, 96)))
    change = factors[0] @ factors[1]
    x = Stream("x").normal((601, 70 if transposed else 96))
    rows = torch.arange(0, 601, 2)
    added = cpu.product(variant, x, codes, rows, transposed, factors) - cpu.product(variant, x, codes, rows, transposed)
    torch.testing.assert_close(added[rows], x[rows] @ (change if transposed else change.T), atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ, reason="needs a GPU")
@pytest.mark.parametrize("grid", ["int8", "int4", "int2", *BLOCK_GRIDS])
def test_the_triton_kernel_is_exact(grid):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pytest.importorskip("triton")
    codes = some_codes(grid, (71, 512))
    x = Stream("x").normal((67, 512))
    expected = matmul.round_activations(x) @ codes.dequantize().T
    found = select._triton_product(x.to(device), QuantLinear(codes, None).to(device).matrix, None)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("name", BLOCK_GRIDS)
def test_the_matrix_that_a_gpus_kernel_is_tried_on_lets_a_right_one_pass(name):
    weight, x = select._test_case(torch.device("cpu"))
    codes = blocks._any_blocks(weight, BLOCK_GRIDS[name])
    expected = matmul.round_activations(x).double() @ codes.dequantize().double().T
    assert select._is_exact(matmul.int8_product, x, codes, expected.float())
    assert not select._is_exact(matmul.float_product, x + 1, codes, expected.float())


@pytest.mark.skipif(not cpu.variants(), reason="needs the kernels")
@pytest.mark.parametrize(("seconds_there", "outruns"), [(2, True), (0.5, False)])
def test_the_cpu_is_preferred_unless_the_other_device_is_quicker(seconds_there, outruns, monkeypatch):
    assert random_blocks("Q4_K").kernel is not None
    monkeypatch.setattr(select, "best_seconds", lambda _, x, codes: seconds_there if codes.data.is_meta else 1)
    assert blocks.cpu_outruns.__wrapped__(torch.device("meta")) == outruns


@pytest.mark.parametrize("lanes", cpu.lanes())
@pytest.mark.parametrize("name", ["int8", "int4", "Q6_K"])
def test_the_kernel_rounds_with_feedback_as_torch_does(lanes, name, monkeypatch):
    def rounded(widths):
        monkeypatch.setattr(cpu, "lanes", lambda: widths)
        layer = QuantLinear(some_codes(name, (37, 256)), None)
        layer.pending_left = Stream("left").normal((37, 3)) / 30
        layer.pending_right = Stream("right").normal((3, 256))
        return round_pending(layer, Stream("inputs").normal((5, 256)), Stream()), layer.dequantize()

    stats, weight = rounded([lanes])
    expected_stats, expected = rounded([])
    assert (weight != expected).any(1).sum() <= 1  # a row goes its own way after a tie
    assert stats.changed == pytest.approx(expected_stats.changed, abs=20)
    assert 0 < stats.clamped == pytest.approx(expected_stats.clamped, abs=3)


@pytest.fixture
def fresh_choice():
    select.integer_kernel.cache_clear()
    yield
    select.integer_kernel.cache_clear()


def test_a_kernel_with_wrong_sums_is_not_used(monkeypatch, fresh_choice, caplog):
    monkeypatch.setattr(select, "_candidates", lambda _: [lambda x, codes, _: torch.zeros(len(x), codes.shape[0])])
    assert kernel_for(torch.device("cpu"), GRIDS["int8"]) is None
    assert "wrong sums" in caplog.text


def test_without_the_kernel_auto_is_float_and_int8_models_still_run(monkeypatch, fresh_choice):
    saved = quantize(tiny_model(width=256), activations="int8")
    with_kernel = logits_of(saved)
    monkeypatch.setattr(cpu, "_library", lambda: None)
    select.integer_kernel.cache_clear()
    assert not any(layer.int8_activations for layer in quantized_layers(quantize(tiny_model(width=256))).values())
    assert (logits_of(saved) - with_kernel).norm() < 0.05 * with_kernel.norm()


def test_int8_activations_stay_close_to_float_ones():
    exact, rounded = (logits_of(quantize(tiny_model(), activations=kind)) for kind in ("float", "int8"))
    assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()


def test_int8_activations_are_refused_for_float8_weights():
    with pytest.raises(QuZOError, match="activations='float'"):
        quantize(tiny_model(), "float8", activations="int8")


@pytest.mark.parametrize(("asked", "after_the_move"), [("auto", False), ("int8", True)])
def test_auto_is_chosen_again_where_the_model_is_moved_to(asked, after_the_move, monkeypatch):
    monkeypatch.setattr(select, "integer_kernel", lambda *_: matmul.float_product)
    model = quantize(tiny_model(width=256), activations=asked)
    assert all(layer.int8_activations for layer in quantized_layers(model).values())
    monkeypatch.setattr(select, "integer_kernel", lambda *_: None)
    assert {layer.int8_activations for layer in quantized_layers(model.to("cpu")).values()} == {after_the_move}
