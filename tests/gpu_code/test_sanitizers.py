"""The CUDA source, run on host threads, is clean under AddressSanitizer, UBSan and ThreadSanitizer."""

import pytest
import torch

from fused_dist_adam.kernels.native import CudaBackend
from tests.gpu import kernels
from tests.gpu.variants import CODED, MAIN, MUON, OTHERS, name

from .stand_in import cuda, host

CPU = torch.device("cpu")

pytestmark = [pytest.mark.compiled, pytest.mark.needs("sanitizers")]


@pytest.fixture(scope="module", params=host.SANITIZERS)
def program(request, tmp_path_factory):
    return host.build(cuda.ROOT / "csrc", request.param, tmp_path_factory.mktemp("host"))


@pytest.fixture
def backend(program, device):
    with cuda.installed(host.SanitizedExtension(program, device)):
        yield CudaBackend(CPU)


# The formats share their source, so these reach every line of it.
@pytest.mark.parametrize("precision", [MAIN[1], MAIN[4], OTHERS[0], OTHERS[4], CODED[0], MUON[0], MUON[3]], ids=name)
def test_update(backend, precision):
    kernels.check_update(backend, CPU, precision)


def test_norm(backend):
    kernels.check_norm(backend, CPU)


def test_sum(backend):
    kernels.check_sum(backend, CPU, [(3, 1, 2048 + 72)])
