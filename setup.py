"""Builds the optional CPU kernel. Without a compiler the package installs all the same and computes in float."""

import sys
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/hf_quzo/quant/native")

kernels = Extension(
    "hf_quzo.quant._kernels",
    sources=[f"{NATIVE}/kernels.c"],
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    extra_compile_args=["-O3", "-g0", "-fno-strict-aliasing", "-fno-trapping-math", "-fno-math-errno"],
    optional=True,
)
setup(ext_modules=[kernels] if sys.platform != "win32" else [])
