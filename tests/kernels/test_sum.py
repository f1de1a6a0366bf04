"""The sum of the peers' parts of a gradient message."""

import weakref

import pytest
import torch

from tests.gpu.kernels import check_sum

from .conftest import CPU


def test_the_sum_has_the_bits_of_adding_the_parts_in_turn(backend):
    check_sum(backend, CPU)


def test_a_message_long_enough_for_several_threads(backend):
    check_sum(backend, CPU, [(3, 2, 20_032)])


def test_each_call_sums_what_the_buffer_then_holds_and_keeps_it_alive(backend):
    parts, out = torch.ones(4, 64, dtype=torch.bfloat16), torch.empty(64)
    call, storage = backend.prepare_sum(parts, 3, out), weakref.ref(parts.untyped_storage())
    call()
    assert (out == 4).all()
    parts.fill_(2)
    del parts
    assert storage() is not None
    call()
    assert (out == 8).all()


@pytest.mark.parametrize(
    ("parts", "first", "out"),
    [
        pytest.param(torch.ones(2, 12), 0, torch.ones(12), id="odd length"),
        pytest.param(torch.ones(2, 8), 0, torch.ones(16), id="other length"),
        pytest.param(torch.ones(8), 0, torch.ones(8), id="flat parts"),
        pytest.param(torch.ones(2, 8), 2, torch.ones(8), id="no such part"),
        pytest.param(torch.ones(2, 16)[:, :8], 0, torch.ones(8), id="strided parts"),
        pytest.param(torch.ones(2, 8), 0, torch.ones(16)[::2], id="strided result"),
        pytest.param(torch.ones(17)[1:].view(2, 8), 0, torch.ones(8), id="misaligned parts"),
        pytest.param(torch.ones(2, 8), 0, torch.ones(9)[1:], id="misaligned result"),
        pytest.param(torch.ones(2, 8).double(), 0, torch.ones(8), id="fp64 parts"),
        pytest.param(torch.ones(2, 8), 0, torch.ones(8).half(), id="fp16 result"),
        pytest.param(torch.ones(2, 8, device="meta"), 0, torch.ones(8), id="two devices"),
    ],
)
def test_tensors_that_the_kernel_cannot_address_are_refused(fused_backend, parts, first, out):
    with pytest.raises(ValueError, match=r"cannot sum .* contiguous and 16-byte aligned"):
        fused_backend.prepare_sum(parts, first, out)
