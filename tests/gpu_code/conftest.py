import contextlib
import os

import pytest
import torch

from fused_dist_adam.kernels.native import CudaBackend
from fused_dist_adam.kernels.triton_backend import TritonBackend

from .stand_in import cuda, triton_driver
from .stand_in.device import Device


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    return cuda.Extension(cuda.build(tmp_path_factory.mktemp("nvcc")))


@pytest.fixture
def device(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.fspath(tmp_path_factory.getbasetemp() / "triton"))
    with Device() as entered:
        yield entered


@pytest.fixture
def start(device, request):
    """`start("triton" or "cuda", target)` makes that backend work on the stand-in device, and returns one."""
    with contextlib.ExitStack() as stack:

        def enter(name, target="sm_90"):
            if name == "triton":
                stack.enter_context(triton_driver.Driver(device, target))
                return TritonBackend(torch.device("cpu"))
            built = request.getfixturevalue("extension")
            stack.enter_context(built.running_on(device, built.ptx(target)))
            return CudaBackend(torch.device("cpu"))

        yield enter
