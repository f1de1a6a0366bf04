"""Build the CPU and CUDA kernels. Neither needs torch to build, and the package installs without either."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# Without fused multiply-add every processor gives the same bits. The two -fno-*-math flags change no result: they
# let the compiler vectorise square roots and selects.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
# Tried in turn. GCC would turn short copies into `rep movs`, which halves the speed of amsgrad; Clang refuses the flag
# that stops it; and some compilers, such as Apple's, come without OpenMP.
OPTIONAL_CXX_FLAGS = (["-fopenmp", "-fno-tree-loop-distribute-patterns"], ["-fopenmp"], [])
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false"]
HIDDEN = "-fvisibility=hidden"
GPU_ARCHITECTURES = (80, 90, 100)  # other GPUs get PTX, which their driver compiles on first use
OLDEST_GPU = 75
BUILD_ERRORS = (CCompilerError, ExecError, PlatformError, OSError, subprocess.CalledProcessError)


def find_nvcc() -> str | None:
    """Prefer the toolkit that CUDA_HOME names, as torch does."""
    home = os.environ.get("CUDA_HOME")
    if home:
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def gpu_code_flags(nvcc: str) -> list[str]:
    known = subprocess.run([nvcc, "--list-gpu-code"], check=True, capture_output=True, text=True).stdout.split()
    compiled = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in GPU_ARCHITECTURES if f"sm_{arch}" in known]
    oldest = OLDEST_GPU if f"sm_{OLDEST_GPU}" in known else GPU_ARCHITECTURES[0]
    return [*compiled, f"-gencode=arch=compute_{oldest},code=compute_{oldest}"]


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(self.extensions)

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # or a failed build would ship the result of an earlier one
        try:
            if extension.sources[0].endswith(".cu"):
                self._build_cuda(extension, output)
            else:
                self._build_cpu(extension)
        except BUILD_ERRORS as error:
            print(f"warning: installing without {extension.name}: {error}", file=sys.stderr)

    def _build_cpu(self, extension: Extension) -> None:
        for flags in OPTIONAL_CXX_FLAGS:
            extension.extra_compile_args, extension.extra_link_args = [*CXX_FLAGS, HIDDEN, *flags], flags
            try:
                super().build_extension(extension)
                return
            except BUILD_ERRORS:
                if not flags:
                    raise

    def _build_cuda(self, extension: Extension, output: Path) -> None:
        nvcc = find_nvcc()
        if nvcc is None:
            raise FileNotFoundError("nvcc was not found")
        includes = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
        # A private, static CUDA runtime lets the module load beside any torch, and where there is no driver.
        linking = ["--shared", "--cudart=static", f"-Xcompiler=-fPIC,{HIDDEN}", "-Xlinker=--exclude-libs=ALL"]
        flags = [*NVCC_FLAGS, *gpu_code_flags(nvcc), "--threads=0", *includes, *linking]
        subprocess.run([nvcc, *flags, *extension.sources, "-o", output], check=True)


def kernel_module(name: str, source: str) -> Extension:
    return Extension(f"fused_dist_adam.kernels.{name}", [source], py_limited_api=True, optional=True)


if __name__ == "__main__":
    setup(
        ext_modules=[kernel_module("_cpu", "csrc/cpu.cpp"), kernel_module("_cuda", "csrc/cuda.cu")],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
