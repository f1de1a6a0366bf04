"""The real CUDA extension, built by nvcc with the installer's flags, but linked to `runtime.cpp`."""

import contextlib
import ctypes
import importlib.util
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from .device import parse

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
MODULE = "fused_dist_adam.kernels._cuda"
SETUP = runpy.run_path(str(ROOT / "setup.py"))

_LIBRARY = "_cuda.abi3.so"
_Handler = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_uint,
    ctypes.c_uint,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_int,
    ctypes.c_size_t,
)


def _find_nvcc():
    if nvcc := SETUP["find_nvcc"]():
        return nvcc
    raise RuntimeError("these checks need nvcc (12.8 or newer) on the PATH or in CUDA_HOME; make test fetches one")


def _nvcc(*arguments):
    flags = [*SETUP["NVCC_FLAGS"], f"-I{sysconfig.get_path('include')}"]
    subprocess.run([_find_nvcc(), *flags, *arguments], check=True, timeout=280)


def compile_ptx(sources):
    _nvcc("-arch=sm_90", "--ptx", sources / "cuda.cu", "-o", sources / "cuda.ptx")
    return (sources / "cuda.ptx").read_text()


def build(folder):
    _nvcc(
        *SETUP["gpu_code_flags"](_find_nvcc()),
        *("--threads=0", "--keep", f"--keep-dir={folder}", "--shared", "--cudart=none", "--cudadevrt=none"),
        *("-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic"),  # a CUDA build of torch has loaded the real runtime
        *(ROOT / "csrc/cuda.cu", HERE / "runtime.cpp", "-o", folder / _LIBRARY),
    )
    return folder


class Extension:
    """What `build` left in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self._library = folder / _LIBRARY
        spec = importlib.util.spec_from_file_location(MODULE, self._library)
        self._module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._module)

    def ptx(self, target):
        return (self.folder / f"cuda.{target.replace('sm', 'compute')}.ptx").read_text()

    def cubin(self, target):
        (path,) = self.folder.glob(f"cuda.{target.replace('sm', 'compute')}*.cubin")
        return path.read_bytes()

    @contextlib.contextmanager
    def running_on(self, device, ptx):
        """Make this the package's extension. A fault reaches the caller as CUDA's errors do, as a `RuntimeError`."""
        faults = []

        @_Handler
        def handle(name, grid, threads, arguments, index, stream):
            try:
                kernel = parse(ptx)[name.decode()]
                values = [ctypes.string_at(arguments[i], size) for i, size in enumerate(kernel.parameters.values())]
                device.launch(kernel, values, index=index, stream=stream, grid=grid, threads=threads)
            except Exception as fault:  # it cannot pass through C++
                faults.append(fault)
                return 1
            return 0

        ctypes.CDLL(str(self._library)).set_launch_handler(handle)
        try:
            with installed(self._module):
                yield
        except RuntimeError:
            if faults:
                raise faults[0] from None
            raise


@contextlib.contextmanager
def installed(module):
    """`mock.patch.dict` would also forget every module that is imported meanwhile."""
    previous = sys.modules.get(MODULE)
    sys.modules[MODULE] = module
    try:
        yield
    finally:
        del sys.modules[MODULE]
        if previous:
            sys.modules[MODULE] = previous
