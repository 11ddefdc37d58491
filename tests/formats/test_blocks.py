"""GGUF's block types, against the `gguf` package's dequantizer."""

import gguf
import pytest
import torch
from blocks import random_blocks

from hf_quzo.quant import cpu_kernel, matmul
from hf_quzo.quant.layouts.base import add_to_codes
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.randomness import Stream

pytestmark = pytest.mark.parametrize("name", BLOCK_GRIDS)


def reference(codes):
    return torch.from_numpy(gguf.dequantize(codes.data.numpy(), gguf.GGMLQuantizationType[codes.grid.name]))


@pytest.mark.parametrize("kernel", [True, False])
def test_blocks_dequantize_as_the_gguf_package_does(name, kernel, monkeypatch):
    monkeypatch.setattr(cpu_kernel, "variants", cpu_kernel.variants if kernel else tuple)
    codes = random_blocks(name)
    assert torch.equal(codes.dequantize(), reference(codes))


@pytest.mark.parametrize("variant", cpu_kernel.variants())
def test_the_integer_kernels_are_exact_even_at_full_range(name, variant):
    codes, x = random_blocks(name), Stream("x").normal((7, 512))
    codes.write(slice(0, 1), torch.full((512 // codes.group_size, codes.group_size), float(codes.grid.high)))
    x[0], x[1] = 1, -1
    expected = (matmul.round_activations(x).double() @ reference(codes).double().T).float()
    torch.testing.assert_close(
        cpu_kernel.product(variant, x, codes, None), expected, atol=1e-5 * expected.abs().max(), rtol=0
    )


def test_codes_move_without_bias_and_nothing_else_does(name):
    codes, whole = random_blocks(name), slice(0, 37)
    before, start, scales = codes.data.clone(), reference(codes), codes.scale_and_shift(whole)[0]
    add_to_codes(codes, lambda rows: torch.zeros(codes.shape)[rows], Stream())
    assert torch.equal(codes.data, before)
    free = ((codes.read(whole) < codes.grid.high) & (scales.abs() > 1e-20)).view(codes.shape)
    spacing = scales.expand(-1, codes.group_size).reshape(codes.shape)
    add_to_codes(codes, lambda rows: 0.3 * spacing[rows], Stream())
    assert torch.equal(codes.scale_and_shift(whole)[0], scales)
    assert float(((reference(codes) - start) / spacing)[free].mean()) == pytest.approx(0.3, abs=0.015)
