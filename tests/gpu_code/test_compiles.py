"""Both GPU backends compile for every target, to wide accesses and without spills."""

import re

import pytest
import torch

from fused_dist_adam.kernels import Column, Formula, Master, Span, select_backend, table
from fused_dist_adam.kernels.triton_backend import TritonBackend
from tests.gpu.kernels import Case, check_sum, random_fragment
from tests.gpu.variants import CODED, FP32, MAIN, name

from . import resources
from .stand_in.triton_driver import TARGETS, Driver
from .variants import CHECKED

CPU = torch.device("cpu")
USUAL = MAIN + CODED[:3]

pytestmark = pytest.mark.compiled


@pytest.fixture
def show(record_property):
    def add_row(backend, target, kernel, used):
        record_property("gpu_resources", f"{backend:<6} {target:<6} {kernel:<44} {used}")

    return add_row


def assert_wide(used, precision):
    if precision.is_coded:  # four elements an access, which are 32 bits of codes
        assert used.stores[4 * 8 * precision.param.itemsize] and used.loads[4 * 8 * precision.grad.itemsize]
        byte_tensors = 2 + (precision.master == Master.BYTE_REMAINDER)
        assert used.stores[32] >= byte_tensors + 2  # and the headers, of a whole tile and of any other
        return
    written = 3 + (precision.param == FP32) + (precision.master == Master.COPY)  # three moments, with amsgrad's
    assert used.stores[128] >= written
    assert used.loads[128] >= written + (precision.grad == FP32)


def launch_update(precision):
    fragment, grad = random_fragment(Case(1), 0, precision)
    TritonBackend(CPU).prepare_update([fragment], CPU)([grad], torch.ones(1, len(Column)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", CHECKED, ids=name)
def test_triton_update(device, show, target, precision):
    with Driver(device, target, execute=False) as driver:
        launch_update(precision)
    (kernel,) = driver.compiled
    used = resources.of_triton(kernel)
    assert used.spilled_bytes <= (0 if precision in USUAL else 16)  # ptxas may trade a register or two for occupancy
    if precision.formula != Formula.ADAM:  # it moves four elements an access
        assert used.stores[4 * 8 * precision.param.itemsize] and used.loads[4 * 8 * precision.grad.itemsize]
        assert kernel.metadata.shared == 0
    if precision in USUAL:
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


@pytest.mark.parametrize("target", TARGETS)
def test_triton_sum(device, show, target):
    with Driver(device, target, execute=False) as driver:
        TritonBackend(CPU).prepare_sum(torch.zeros(1, 8), 0, torch.zeros(8))()
    used = resources.of_triton(*driver.compiled)
    show("triton", target, "sum_kernel", used)
    assert used.spilled_bytes == 0 and set(used.loads) == set(used.stores) == {128}


def test_no_sum_compiles_after_the_backend_is_selected(device):
    with Driver(device) as driver:
        backend = select_backend("triton", CPU, [])
        compiled = driver.compiled
        check_sum(backend, CPU, [(1, 0, 8), (16, 1, 128)])
        assert driver.compiled == compiled


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_cuda(extension, show, target):
    kernels = {}
    for mangled, used in resources.of_cubin(extension.cubin(target)).items():
        kernel, code = re.search(r"\d([a-z_]+_kernel)(?:ILi(n?\d+))?", mangled).groups()
        kernels[int(code.replace("n", "-")) if code else kernel] = used
        assert used.spilled_bytes == 0, mangled
    for precision in USUAL:
        show("cuda", target, name(precision), kernels[table.format_code(precision)])
        assert_wide(kernels[table.format_code(precision)], precision)
    show("cuda", target, "any other format", kernels[-1])
    show("cuda", target, "any other format with 8-bit moments", kernels[-2])
    show("cuda", target, "Muon's formulas", kernels[-3])
    assert kernels[-3].loads[128] and kernels[-3].stores[128]
    for kernel in ("norm_kernel", "finish_norm_kernel", "sum_kernel"):
        show("cuda", target, kernel, kernels[kernel])
    assert kernels["norm_kernel"].loads[128] > 0
    assert set(kernels["sum_kernel"].loads) == set(kernels["sum_kernel"].stores) == {128}
