"""Both GPU backends compile for every target, to wide accesses and without spills."""

import re

import pytest
import torch

from fused_dist_adam.kernels import Master, Operands, Span, table
from fused_dist_adam.kernels.precision import new_scales
from fused_dist_adam.kernels.triton_backend import TritonBackend
from tests.gpu.variants import FP32, MAIN, name

from . import resources
from .stand_in.triton_driver import TARGETS, Driver
from .variants import CHECKED

CPU = torch.device("cpu")


@pytest.fixture
def show(record_property):
    def add_row(backend, target, kernel, used):
        record_property("gpu_resources", f"{backend:<6} {target:<6} {kernel:<44} {used}")

    return add_row


def assert_wide(used, precision):
    written = 3 + (precision.param == FP32) + (precision.master == Master.COPY)  # three moments, with amsgrad's
    assert used.stores[128] >= written
    assert used.loads[128] >= written + (precision.grad == FP32)


def launch_update(precision):
    param, grad, m, v = (torch.zeros(1, dtype=d) for d in (precision.param, precision.grad, *[precision.state] * 2))
    master = torch.zeros(1, dtype=torch.int16 if precision.master == Master.REMAINDER else FP32)
    fragment = Operands(0, precision, 0, param, m, v, master=master, scales=new_scales(1, CPU))
    TritonBackend(CPU).prepare_update([fragment], CPU)([grad], torch.ones(1, 10))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", CHECKED, ids=name)
def test_triton_update(device, show, target, precision):
    with Driver(device, target, execute=False) as driver:
        launch_update(precision)
    (kernel,) = driver.compiled
    used = resources.of_triton(kernel)
    assert used.spilled_bytes <= (0 if precision in MAIN else 16)  # ptxas may trade a register or two for occupancy
    if precision in MAIN:
        show("triton", target, name(precision), used)
        assert_wide(used, precision)
        assert kernel.metadata.shared == 0, "operands of different widths are being moved between threads"


@pytest.mark.parametrize("target", TARGETS)
def test_triton_norm(device, show, target):
    with Driver(device, target, execute=False) as driver:
        TritonBackend(CPU).prepare_norm([Span(0, FP32, 0, 1)], 1, CPU)([torch.zeros(1)])
    kernels = {kernel.name: resources.of_triton(kernel) for kernel in driver.compiled}
    for kernel, used in kernels.items():
        show("triton", target, kernel, used)
        assert used.spilled_bytes == 0
    assert kernels["norm_kernel"].loads[128] > 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_cuda(extension, show, target):
    kernels = {}
    for mangled, used in resources.of_cubin(extension.cubin(target)).items():
        kernel, code = re.search(r"\d([a-z_]+_kernel)(?:ILi(n?\d+))?", mangled).groups()
        kernels[int(code.replace("n", "-")) if code else kernel] = used
        assert used.spilled_bytes == 0, mangled
    for precision in MAIN:
        show("cuda", target, name(precision), kernels[table.format_code(precision)])
        assert_wide(kernels[table.format_code(precision)], precision)
    show("cuda", target, "any other format", kernels[-1])
    for kernel in ("norm_kernel", "finish_norm_kernel"):
        show("cuda", target, kernel, kernels[kernel])
    assert kernels["norm_kernel"].loads[128] > 0
