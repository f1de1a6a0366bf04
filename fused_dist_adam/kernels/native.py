"""The backends that call the extension modules built from `csrc/`."""

from __future__ import annotations

import abc
import importlib
from types import ModuleType

import torch

from . import gpu, table
from .fused import FusedBackend, NormLaunch, SumLaunch, UpdateLaunch
from .interface import Column
from .low_bit import CODE_BLOCK
from .precision import SCALE_BLOCK

ISAS = ("portable", "avx2", "avx512")  # each runs wherever a later one does
LAYOUT = (
    table.UPDATE_CHUNK,
    table.NORM_CHUNK,
    table.SUM_VECTOR,
    SCALE_BLOCK,
    CODE_BLOCK,
    len(table.FragmentField),
    len(table.SpanField),
    len(Column),
)


def load_extension(name: str, tool: str) -> ModuleType:
    qualified = f"{__package__}.{name}"
    try:
        module = importlib.import_module(qualified)
    except ModuleNotFoundError:
        raise RuntimeError(
            f"its extension was not built; reinstall fused_dist_adam with {tool} present "
            "(`pip install -v --no-cache-dir` shows the build)"
        ) from None
    if module.layout() != LAYOUT:
        raise RuntimeError("its extension was built from another version of the source; reinstall fused_dist_adam")
    return module


def cpu_extension() -> ModuleType:
    return load_extension("_cpu", "a C++17 compiler")


class _NativeBackend(FusedBackend):
    _module: ModuleType

    @abc.abstractmethod
    def _target(self, device: torch.device) -> tuple[int, int]:
        """The two integers that tell the extension where to run."""

    def launch_update(self, launch: UpdateLaunch) -> None:
        self._module.update(
            table.format_code(launch.precision),
            launch.fragments.data_ptr(),
            launch.chunks.data_ptr(),
            launch.chunks.shape[0],
            launch.grads.data_ptr(),
            launch.coefficients.data_ptr(),
            self._target(launch.fragments.device),
        )

    def launch_norm(self, launch: NormLaunch) -> None:
        self._module.norm(
            launch.spans.data_ptr(),
            launch.spans.shape[0],
            launch.chunks.data_ptr(),
            launch.chunks.shape[0],
            launch.tensors.data_ptr(),
            launch.partials.data_ptr(),
            launch.result.data_ptr(),
            launch.result.shape[1],
            self._target(launch.spans.device),
        )

    def launch_sum(self, launch: SumLaunch) -> None:
        self._module.sum(launch.arguments, self._target(launch.device))


class CpuBackend(_NativeBackend):
    name = "cpu"

    def __init__(self, device: torch.device, isa: str | None = None) -> None:
        """`isa` forces one of `self.isas`; the default is the widest."""
        if device.type != "cpu":
            raise RuntimeError(f"it needs tensors on the CPU, and these are on {device}")
        self._module = cpu_extension()
        widest, self._threaded = self._module.describe()
        self.isas = ISAS[: widest + 1]
        if isa is not None and isa not in self.isas:
            raise RuntimeError(f"this processor runs {self.isas}, not {isa!r}")
        self._isa: int = widest if isa is None else ISAS.index(isa)

    def __str__(self) -> str:
        threads = "on torch's threads" if self._threaded else "on one thread, since the compiler had no OpenMP"
        return f"{ISAS[self._isa]} code, {threads}"

    def _target(self, device: torch.device) -> tuple[int, int]:
        return self._isa, torch.get_num_threads()


class CudaBackend(_NativeBackend):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise RuntimeError("it needs an NVIDIA GPU")
        self._module = load_extension("_cuda", "nvcc")
        gpu.require(device)

    def __str__(self) -> str:
        return "built with CUDA {}.{}".format(*self._module.describe())

    def _target(self, device: torch.device) -> tuple[int, int]:
        return gpu.device_and_stream(device)
