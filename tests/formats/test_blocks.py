"""GGUF's block types, against the `gguf` package's dequantizer."""

import gguf
import pytest
import torch
from blocks import random_blocks

from hf_quzo import QuZOError
from hf_quzo.quant import matmul
from hf_quzo.quant.fitting import requantize
from hf_quzo.quant.kernels import cpu
from hf_quzo.quant.layouts.base import add_to_codes
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.layouts.frozen import CODEBOOK_TYPES, stored_blocks
from hf_quzo.quant.randomness import Stream

each_type = pytest.mark.parametrize("name", BLOCK_GRIDS)


def reference(codes):
    return torch.from_numpy(gguf.dequantize(codes.data.numpy(), gguf.GGMLQuantizationType[codes.grid.name]))


@pytest.mark.parametrize("kernel", [True, False])
@each_type
def test_blocks_dequantize_as_the_gguf_package_does(name, kernel, monkeypatch):
    monkeypatch.setattr(cpu, "variants", cpu.variants if kernel else tuple)
    codes = random_blocks(name)
    assert torch.equal(codes.dequantize(), reference(codes))


@pytest.mark.parametrize("variant", cpu.variants())
@each_type
def test_the_integer_kernels_are_exact_even_at_full_range(name, variant):
    codes = random_blocks(name)
    x = Stream("x").normal((7, 512))
    codes.write(slice(0, 1), torch.full((512 // codes.group_size, codes.group_size), float(codes.grid.high)))
    x[0] = 1
    x[1] = -1
    expected = (matmul.round_activations(x).double() @ reference(codes).double().T).float()
    torch.testing.assert_close(cpu.product(variant, x, codes, None), expected, atol=1e-5 * expected.abs().max(), rtol=0)


@each_type
def test_codes_move_without_bias_and_nothing_else_does(name):
    codes = random_blocks(name)
    whole = slice(0, 37)
    start = reference(codes)
    scales = codes.scale_and_shift(whole)[0]
    stats = add_to_codes(codes, lambda rows: torch.zeros(codes.shape)[rows], Stream())
    assert torch.equal(reference(codes), start)
    assert (stats.changed, stats.clamped) == (0, 0)
    free = ((codes.read(whole) < codes.grid.high) & (scales.abs() > 1e-20)).view(codes.shape)
    spacing = scales.expand(-1, codes.group_size).reshape(codes.shape) * codes.grid.spacing
    stats = add_to_codes(codes, lambda rows: 0.3 * spacing[rows], Stream())
    assert stats.clamped > 0
    assert torch.equal(codes.scale_and_shift(whole)[0], scales)
    assert float(((reference(codes) - start) / spacing)[free].mean()) == pytest.approx(0.3, abs=0.015)


@each_type
def test_weights_that_leave_their_range_get_a_wider_one(name):
    codes = random_blocks(name)
    wanted = 4 * reference(codes)
    requantize(codes, wanted, None, Stream())
    assert (reference(codes) - wanted).norm() < 0.2 * wanted.norm()


@pytest.mark.parametrize("name", [*CODEBOOK_TYPES, "IQ1_S"])
def test_types_that_cannot_be_tuned_are_read_as_the_gguf_package_reads_them(name):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    blocks = Stream(name).bits((74, size), torch.uint8)
    blocks[:, :2] = (Stream().normal((74, 1)) / 1000).half().view(torch.uint8)
    codes = stored_blocks(name, (37, 512), blocks.view(37, -1))
    assert torch.equal(codes.dequantize(slice(3, 30)), reference(codes)[3:30])
    with pytest.raises(QuZOError, match="cannot be changed in place"):
        add_to_codes(codes, lambda rows: torch.ones(codes.shape)[rows], Stream())
