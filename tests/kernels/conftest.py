"""Every test that takes `backend` runs on each backend that works without a GPU."""

import os

import pytest
import torch

from fused_dist_adam.kernels.native import CpuBackend
from fused_dist_adam.kernels.torch_backend import TorchBackend

CPU = torch.device("cpu")
# Triton's interpreter cannot share a process with its compiler, so test_interpreter.py starts one with this set.
INTERPRETED = os.environ.get("KERNEL_TESTS_ON_TRITON") == "1"
FUSED = ["triton"] if INTERPRETED else list(CpuBackend(CPU).isas)


def load_backend(name):
    if name == "triton":
        from fused_dist_adam.kernels.triton_backend import TritonBackend

        return TritonBackend(CPU)
    return TorchBackend() if name == "torch" else CpuBackend(CPU, name)


@pytest.fixture(scope="session", params=FUSED if INTERPRETED else ["torch", *FUSED])
def backend(request):
    return load_backend(request.param)


@pytest.fixture(scope="session", params=FUSED)
def fused_backend(request):
    return load_backend(request.param)
