"""The ARM kernels, cross-compiled and run under QEMU."""

import shutil
import subprocess

import pytest
import torch
from blocks import random_blocks
from processes import ROOT

from hf_quzo.quant import matmul
from hf_quzo.quant.grids import grid_named
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.randomness import Stream

COMPILER = "aarch64-linux-gnu-gcc"
EMULATOR = "qemu-aarch64"
pytestmark = pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="see CONTRIBUTING.md")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "driver"
    flags = [
        "-O3",
        "-fno-strict-aliasing",
        "-fno-trapping-math",
        "-fno-math-errno",
        "-static",
        "-I",
        ROOT / "src/hf_quzo/quant/native",
    ]
    subprocess.run([COMPILER, *flags, ROOT / "tests/quant/product_driver.c", "-o", path], check=True)
    return path


def emulated(driver, cpu, x, codes):
    """The product by each instruction set that the CPU has, and then for GGUF's blocks their weights."""
    parts = [
        b"" if part is None else part.contiguous().numpy().tobytes() for part in (codes.data, codes.scale, codes.shift)
    ]
    sizes = torch.tensor(
        [len(x), *codes.shape, codes.grid.bits, codes.group_size, codes.grid.gguf_type, *map(len, parts)]
    )
    given = b"".join([sizes.numpy().tobytes(), x.numpy().tobytes(), *parts])
    done = subprocess.run([EMULATOR, "-cpu", cpu, driver], input=given, capture_output=True, check=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)


# A Raspberry Pi 4, a Graviton 2, and a CPU with everything. An instruction that one lacks would kill the driver.
@pytest.mark.parametrize(("cpu", "sets"), [("cortex-a72", 1), ("neoverse-n1", 2), ("max", 3)])
@pytest.mark.parametrize("name", ["int8", "int4", "int2", *BLOCK_GRIDS])
def test_each_cpu_finds_its_instructions_and_sums_exactly(name, cpu, sets, driver):
    x = Stream("x").normal((7, 512))
    weight = Stream("w").normal((37, 512))
    codes = random_blocks(name) if name in BLOCK_GRIDS else Codes.from_float(weight, grid_named(name))
    for row, code in enumerate((codes.grid.low, codes.grid.high)):
        codes.write(slice(row, row + 1), torch.full((512 // codes.group_size, codes.group_size), float(code)))
    x[0] = 1
    x[1] = -1
    x[2] = torch.tensor([1.0, -1.0]).repeat(256)
    expected = (matmul.round_activations(x).double() @ codes.dequantize().double().T).float()
    products, weights = emulated(driver, cpu, x, codes).tensor_split([sets * expected.numel()])
    for product in products.view(sets, *expected.shape):
        torch.testing.assert_close(product, expected, atol=1e-5 * expected.abs().max(), rtol=0)
    assert torch.equal(weights, codes.dequantize().flatten() if name in BLOCK_GRIDS else torch.empty(0))
