"""Builds the optional CPU kernel. Without a compiler the package installs all the same and computes in float."""

import sys

from setuptools import Extension, setup

NATIVE = "src/hf_quzo/quant/native"
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

kernels = Extension(
    "hf_quzo.quant._kernels",
    sources=[f"{NATIVE}/kernels.c"],
    depends=[f"{NATIVE}/{name}.h" for name in ("arm", "blocks", "codebooks", "product", "update", "x86")],
    extra_compile_args=["-O3", "-fno-strict-aliasing", "-fno-trapping-math", *OPENMP],
    extra_link_args=OPENMP,
    optional=True,
)
setup(ext_modules=[kernels] if sys.platform != "win32" else [])
