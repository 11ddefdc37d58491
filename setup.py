"""Builds the optional CPU kernels. Without a compiler the package installs all the same and computes in float.

They are a plain C library, written with GCC's vector extensions. So for Windows the compiler is MinGW, there or on
Linux: `_PYTHON_HOST_PLATFORM=win-amd64 python -m build --wheel`.
"""

import subprocess
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = Path("src/hf_quzo/quant/native")
FLAGS = ["-O3", "-g0", "-fno-strict-aliasing", "-fno-trapping-math", "-fno-math-errno"]
# On Windows, GCC spills vectors to a stack that it has not aligned for them.
MINGW = ["x86_64-w64-mingw32-gcc", "-shared", "-static", "-Wa,-muse-unaligned-vector-move"]


class BuildWithMinGW(build_ext):
    def get_ext_filename(self, name: str) -> str:
        return f"{Path(*name.split('.'))}.pyd"

    def run(self) -> None:
        library = Path(self.get_ext_fullpath(kernels.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        try:
            subprocess.run([*MINGW, *FLAGS, *kernels.sources, "-o", library], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"The kernels were not built, which takes MinGW-w64: {error}")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", "win_amd64"


kernels = Extension(
    "hf_quzo.quant._kernels",
    sources=[f"{NATIVE.as_posix()}/kernels.c"],
    depends=sorted(header.as_posix() for header in NATIVE.glob("*.h")),
    extra_compile_args=FLAGS,
    optional=True,
)
for_windows = {"build_ext": BuildWithMinGW, "bdist_wheel": WheelForAnyPython}
setup(ext_modules=[kernels], cmdclass=for_windows if sysconfig.get_platform() == "win-amd64" else {})
