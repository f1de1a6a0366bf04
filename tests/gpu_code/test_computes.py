"""The PTX that Triton and nvcc emit computes Adam, when the package's own host code launches it."""

import mmap

import pytest
import torch

from fused_dist_adam.kernels import Master, Precision
from fused_dist_adam.kernels.native import CpuBackend
from tests.gpu import kernels
from tests.gpu.variants import BF16, CODED, FP16, FP32, MAIN, OTHERS, name

from .variants import CHECKED

CPU = torch.device("cpu")
BACKENDS = ["triton", "cuda"]
# sm_75 is the PTX that ships for GPUs without machine code of their own.
FURTHER_TARGETS = [*((backend, target) for backend in BACKENDS for target in ("sm_80", "sm_100")), ("cuda", "sm_75")]
# Only nvcc has code of its own for these.
CUDA_EXTRAS = [
    Precision(FP32, BF16, FP32, Master.NONE, FP32),
    *(Precision(BF16, grad, FP32, Master.COPY, BF16) for grad in (FP32, BF16)),
    CODED[1],
]

pytestmark = pytest.mark.compiled


def check_update(backend, precision):
    fragments = kernels.check_update(backend, CPU, precision)
    kernels.assert_same_bits(fragments, kernels.check_update(CpuBackend(CPU), CPU, precision))


@pytest.mark.parametrize(
    ("backend", "precision"),
    [*((backend, p) for backend in BACKENDS for p in CHECKED), *(("cuda", p) for p in CUDA_EXTRAS if p not in CHECKED)],
    ids=lambda value: value if isinstance(value, str) else name(value),
)
def test_update_matches_float64_and_the_cpu_kernel(start, backend, precision):
    check_update(start(backend), precision)


@pytest.mark.parametrize("backend", BACKENDS)
def test_norm_matches_float64(start, backend):
    kernels.check_norm(start(backend), CPU)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sum_gives_the_bits_of_numpy_and_uploads_nothing(start, device, backend):
    kernels.check_sum(start(backend), CPU)
    assert device.launches and not device.uploads


@pytest.mark.parametrize(("backend", "target"), FURTHER_TARGETS)
def test_code_for_other_gpus_computes_the_same(start, backend, target):
    backend = start(backend, target)
    for precision in (MAIN[1], CODED[0], next(p for p in OTHERS if p.scaled and p.state == FP16)):
        check_update(backend, precision)
    kernels.check_norm(backend, CPU)
    kernels.check_sum(backend, CPU, [(6, 2, 136)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tensor_past_2_to_the_31_elements(start, device, backend, monkeypatch):
    def untouched_pages(numel, dtype, device):
        return torch.frombuffer(mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)

    device.only_blocks = slice(-2, None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # the norms of the blocks left out
    backend = start(backend)
    kernels.check_far_end(backend, CPU, 2**31 + 5000, untouched_pages)
    kernels.check_far_end_of_sum(backend, CPU, 2**31 + 5000, untouched_pages)
