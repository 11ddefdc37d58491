"""GGUF's block types, against the `gguf` package's dequantizer."""

import gguf
import pytest
import torch

from hf_quzo.quant import cpu_kernel, matmul
from hf_quzo.quant.layouts.base import add_to_codes
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS, Blocks
from hf_quzo.quant.randomness import Stream

HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
pytestmark = pytest.mark.parametrize("name", BLOCK_GRIDS)


def random_blocks(name, shape=(37, 512)):
    """Any bytes at all, but for scales of a sane size and either sign."""
    codes, size = (
        Blocks.empty(BLOCK_GRIDS[name], shape, None, "cpu"),
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1],
    )
    blocks = codes.data.copy_(Stream(name).bits(codes.data.shape, torch.uint8)).view(-1, size)
    for start in HALVES.get(name, (0,)):
        blocks[:, start : start + 2] = (Stream(start).normal((len(blocks), 1)) / 1000).half().view(torch.uint8)
    return codes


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
