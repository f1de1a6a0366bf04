"""Each check can fail: plant a fault in a copy of the kernels' source, and see which check refuses it."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

from fused_dist_adam import kernels as package
from fused_dist_adam.kernels.native import CudaBackend
from tests.gpu import kernels
from tests.gpu.variants import MAIN

from . import ptx, resources
from .stand_in import cuda, host
from .stand_in.triton_driver import Driver
from .test_compiles import assert_wide

CPU = torch.device("cpu")

pytestmark = pytest.mark.compiled


def update(backend):
    kernels.check_update(backend, CPU, MAIN[0])


def norm(backend):
    kernels.check_norm(backend, CPU)


# The file, the right text, the wrong text, and what to run.
CUDA_FAULTS = {
    "false alignment": ("cuda_kernels.cuh", "% alignof(Vector<float>) == 0", "% 2 == 0", update),
    "tail overrun": ("cuda_kernels.cuh", "i < remaining ? data", "i <= remaining ? data", update),
    "missing barrier": ("cuda_kernels.cuh", "__syncthreads();", "", norm),
}
TRITON_FAULTS = {
    "false alignment": ("triton_formats.py", "ALIGNMENT = tl.constexpr(16)", "ALIGNMENT = tl.constexpr(2)", update),
    "tail overrun": ("triton_formats.py", "< (end - start)", "<= (end - start)", update),
    "overlapping chunks": ("triton_update.py", "tl.minimum(start + _CHUNK, numel)", "numel", update),
    "approximate root": ("triton_update.py", "tl.sqrt_rn(", "tl.sqrt(", update),
    "wrong formula": ("triton_update.py", "w * decay - ", "w - ", update),
    "lost hint": ("triton_formats.py", "16 if DTYPE == FP32 else 4 if DTYPE == INT8 else 8", "2", update),
}
EXECUTOR_FINDS = {
    "false alignment": ptx.Misaligned,
    "tail overrun": ptx.OutOfBounds,
    "missing barrier": ptx.Race,
    "overlapping chunks": ptx.Race,
    "approximate root": ptx.UnknownInstruction,
}


def plant(path, right, wrong):
    text = path.read_text()
    assert right in text, f"{path.name} has changed: plant this fault another way"
    path.write_text(text.replace(right, wrong))


def faulty_cuda(fault, folder):
    file, right, wrong, check = CUDA_FAULTS[fault]
    shutil.copytree(cuda.ROOT / "csrc", folder, dirs_exist_ok=True)
    plant(folder / file, right, wrong)
    return check


@pytest.fixture
def faulty_triton(tmp_path, monkeypatch):
    def load(fault):
        file, right, wrong, check = TRITON_FAULTS[fault]
        for source in Path(package.__path__[0]).glob("triton_*.py"):
            shutil.copy(source, tmp_path)
            monkeypatch.delitem(sys.modules, f"{package.__name__}.{source.stem}")
            monkeypatch.delattr(package, source.stem)
        plant(tmp_path / file, right, wrong)
        monkeypatch.setattr(package, "__path__", [str(tmp_path)])
        return importlib.import_module(f"{package.__name__}.triton_backend").TritonBackend(CPU), check

    return load


@pytest.mark.parametrize("fault", [fault for fault in TRITON_FAULTS if fault in EXECUTOR_FINDS])
def test_the_executor_refuses_faulty_triton(device, faulty_triton, fault):
    backend, check = faulty_triton(fault)
    with Driver(device), pytest.raises(EXECUTOR_FINDS[fault]):
        check(backend)


def test_float64_refuses_a_wrong_formula(device, faulty_triton):
    backend, check = faulty_triton("wrong formula")
    with Driver(device), pytest.raises(AssertionError, match=r"weight.* of row 0"):
        check(backend)


def test_the_width_check_refuses_a_lost_alignment_hint(device, faulty_triton):
    backend, check = faulty_triton("lost hint")
    with Driver(device) as driver:
        check(backend)  # still right, only slow
    with pytest.raises(AssertionError):
        assert_wide(resources.of_triton(*driver.compiled), MAIN[0])


@pytest.mark.parametrize("fault", CUDA_FAULTS)
def test_the_executor_refuses_faulty_cuda(device, extension, tmp_path, fault):
    check = faulty_cuda(fault, tmp_path)
    with pytest.raises(EXECUTOR_FINDS[fault]), extension.running_on(device, cuda.compile_ptx(tmp_path)):
        check(CudaBackend(CPU))


@pytest.mark.parametrize(
    ("fault", "sanitizer", "report"),
    [
        ("false alignment", "asan+ubsan", "runtime error: .*misaligned address"),
        ("tail overrun", "asan+ubsan", "AddressSanitizer: heap-buffer-overflow"),
        ("missing barrier", "tsan", "ThreadSanitizer: data race"),
    ],
)
@pytest.mark.needs("sanitizers")
def test_a_sanitizer_refuses_faulty_cuda(device, tmp_path, fault, sanitizer, report):
    check = faulty_cuda(fault, tmp_path)
    module = host.SanitizedExtension(host.build(tmp_path, sanitizer, tmp_path), device)
    with cuda.installed(module), pytest.raises(host.Report, match=report):
        check(CudaBackend(CPU))
