"""The kernels for ARM under QEMU, and those of the Windows wheel under Wine, against this machine's own."""

import contextlib
import ctypes
import os
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from blocks import random_blocks
from processes import ROOT

from hf_quzo.quant.grids import GRIDS
from hf_quzo.quant.kernels import attention, cpu, tokenwise
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS
from hf_quzo.quant.layouts.quanto import Codes
from hf_quzo.quant.linear import QuantLinear
from hf_quzo.quant.pending import round_pending
from hf_quzo.quant.randomness import Stream

ARM_COMPILER = "aarch64-linux-gnu-gcc"
WINDOWS_COMPILER = "x86_64-w64-mingw32-gcc"
DRIVER = ROOT / "tests/quant/driver.c"
# A Raspberry Pi 4, a Graviton 2, and a CPU with everything. An instruction that one lacks would kill the driver.
ARM_SETS = {"cortex-a72": ("neon",), "neoverse-n1": ("neon", "dotprod"), "max": ("neon", "dotprod", "i8mm")}
pytestmark = pytest.mark.skipif(not cpu.variants(), reason="needs the kernels")


def needs(*programs):
    if not all(map(shutil.which, programs)):
        pytest.skip(f"needs {' and '.join(programs)}: see CONTRIBUTING.md")


class Remote:
    """Stands in for `cpu.run`. The memory that a job points to goes to the driver with it, and comes back."""

    def __init__(self, process):
        self.process = process
        self.variants = tuple(process.stdout.readline().decode().split())
        self.storages = {}

    @contextlib.contextmanager
    def computing(self, variant):
        def data_ptr(tensor, own=torch.Tensor.data_ptr):
            self.storages[own(tensor)] = tensor.untyped_storage()
            return own(tensor)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "data_ptr", data_ptr)
            patch.setattr(cpu, "run", self.run)
            patch.setattr(cpu, "variants", lambda: self.variants[: self.variants.index(variant) + 1])
            yield
        self.storages.clear()

    def run(self, name, job):
        words = struct.unpack_from(f"{ctypes.sizeof(job) // 8}Q", job)
        pointers = {8 * place: word for place, word in enumerate(words) if word and word in self.storages}
        request = [sized(name.encode()), sized(bytes(job)), struct.pack("q", len(pointers))]
        memories = []
        for place, address in pointers.items():
            storage = self.storages[address]
            memories.append((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
            request += [
                struct.pack("q", place),
                sized(memories[-1].raw),
                struct.pack("q", address - storage.data_ptr()),
            ]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        for memory in (job, *memories):
            assert self.process.stdout.readinto(memory) == ctypes.sizeof(memory)


def sized(data):
    return struct.pack("q", len(data)) + data


@pytest.fixture(scope="module")
def arm_build(tmp_path_factory):
    needs(ARM_COMPILER, "qemu-aarch64")
    folder = tmp_path_factory.mktemp("arm")
    flags = ["-O3", "-fno-strict-aliasing", "-fno-trapping-math", "-fno-math-errno", "-shared", "-fPIC"]
    source = ROOT / "src/hf_quzo/quant/native/kernels.c"
    subprocess.run([ARM_COMPILER, *flags, source, "-o", folder / "kernels.so"], check=True)
    subprocess.run([ARM_COMPILER, DRIVER, "-o", folder / "driver"], check=True)
    return folder


@pytest.fixture(scope="module")
def windows_wheel(tmp_path_factory):
    needs(WINDOWS_COMPILER)
    folder = tmp_path_factory.mktemp("windows")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    variables = os.environ | {"_PYTHON_HOST_PLATFORM": "win-amd64"}
    subprocess.run([sys.executable, "-m", "build", "--wheel"], cwd=folder, env=variables, check=True)
    return next(folder.glob("dist/*.whl"))


@pytest.fixture(scope="module", params=[*ARM_SETS, "windows"])
def remote(request):
    variables = dict(os.environ)
    if request.param == "windows":
        needs("wine")
        wheel = request.getfixturevalue("windows_wheel")
        with zipfile.ZipFile(wheel) as archive:
            library = archive.extract("hf_quzo/quant/_kernels.pyd", wheel.parent)
        subprocess.run([WINDOWS_COMPILER, DRIVER, "-o", wheel.with_name("driver.exe")], check=True)
        variables |= {"WINEPREFIX": str(wheel.with_name("wine")), "WINEDEBUG": "-all"}
        command = ["wine", wheel.with_name("driver.exe"), library]
    else:
        folder = request.getfixturevalue("arm_build")
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", request.param]
        command = [*emulator, folder / "driver", folder / "kernels.so"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as process:
        machine = Remote(process)
        assert machine.variants == ARM_SETS.get(request.param, cpu.variants())
        # The ARM CPUs each add one instruction set to the one before.
        machine.tested = machine.variants if request.param == "windows" else machine.variants[-1:]
        yield machine


def assert_same_there(remote, compute, tolerance=1e-5):
    expected = compute()
    for variant in remote.tested:
        with remote.computing(variant):
            found = compute()
        for there, here in zip(found, expected, strict=True):
            assert (there - here).norm() <= tolerance * here.norm()


def test_the_windows_wheel_has_the_kernels_and_suits_any_python(windows_wheel):
    assert windows_wheel.name.endswith("-py3-none-win_amd64.whl")
    with zipfile.ZipFile(windows_wheel) as archive:
        assert archive.read("hf_quzo/quant/_kernels.pyd").startswith(b"MZ")


@pytest.mark.parametrize("name", ["int8", "int4", "int2", *BLOCK_GRIDS])
def test_products_are_the_same_even_at_full_range(name, remote):
    codes = random_blocks(name) if name in BLOCK_GRIDS else Codes.from_float(Stream().normal((37, 512)), GRIDS[name])
    for row, code in enumerate((codes.grid.low, codes.grid.high)):
        codes.write(slice(row, row + 1), torch.full((512 // codes.group_size, codes.group_size), float(code)))
    x = Stream("x").normal((7, 512))
    x[0] = 1
    x[1] = -1
    x[2] = torch.tensor([1.0, -1.0]).repeat(256)
    factors = (Stream().normal((37, 3)) / 1000, Stream().normal((3, 512)))

    def product(*operands, **options):
        return cpu.product(cpu.variants()[-1], *operands, codes, None, **options)

    assert_same_there(remote, lambda: [product(x, factors=factors), codes.dequantize()])
    assert_same_there(remote, lambda: [product(x[:, :37], transposed=True)], 1e-3)  # a tie may round either way


def test_the_rest_of_a_block_and_its_gradients_are_the_same(remote):
    sequences = attention.Sequences.of(torch.arange(23), torch.tensor([21, 2]), torch.tensor([21, 2]))
    x = Stream("x").normal((1, 23, 4, 16)).requires_grad_()
    cos, sin = Stream("angles").normal((2, 1, 23, 16))

    def compute():
        heads = tokenwise.rotated(tokenwise.rms_norm(x, cos[0, 0], 1e-6), cos, sin)[0]
        mixed = attention.attend(heads, heads[:, :2], x[0, :, 2:], sequences, 0.25, None)
        y = tokenwise.gated(mixed, heads)
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    assert_same_there(remote, compute)


def test_rounding_with_feedback_is_the_same(remote):
    def compute():
        layer = QuantLinear(random_blocks("Q4_0", (37, 64)), None)
        layer.pending_left = Stream().normal((37, 3)) / 1000
        layer.pending_right = Stream().normal((3, 64))
        stats = round_pending(layer, Stream().normal((5, 64)), Stream())
        return layer.dequantize(), torch.tensor([stats.changed, stats.clamped]).float()

    assert_same_there(remote, compute)
