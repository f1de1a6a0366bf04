"""The shared transport's copies and sums, against torch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_dist_adam.comm.transport import streaming

OFFSETS = st.integers(0, 70)
SIZES = st.builds(int.__add__, st.sampled_from([0, 2**13, 2**15, 2**17, 3 * 2**18]), st.integers(0, 200))


@pytest.fixture(scope="module", autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def noise(numel, seed):
    return torch.randn(numel, generator=torch.Generator().manual_seed(seed))


@given(SIZES, OFFSETS, OFFSETS)
def test_a_copy_changes_exactly_its_target(numel, to, start):
    source = noise(numel + 100, 0).view(torch.uint8)[start : start + numel]
    memory, expected = torch.full((2, numel + 200), 7, dtype=torch.uint8)
    streaming.copy(memory[to : to + numel], source)
    expected[to : to + numel] = source
    assert torch.equal(memory, expected)


@given(SIZES, OFFSETS, OFFSETS, st.sampled_from([torch.float32, torch.float64]))
def test_a_sum_changes_exactly_its_target(numel, to, start, dtype):
    first, second = noise(numel, 0).to(dtype), noise(numel + start, 1).to(dtype)[start:]
    memory, expected = torch.full((2, numel + 200), 7, dtype=dtype)
    streaming.add(memory[to : to + numel], first, second)
    expected[to : to + numel] = first + second
    assert torch.equal(memory, expected)


@pytest.mark.parametrize(
    "disguise",
    [
        torch._neg_view,
        torch.Tensor.bfloat16,
        lambda values: values.repeat_interleave(2)[::2],
        lambda values: torch._efficientzerotensor(len(values)),
    ],
)
def test_a_gradient_whose_memory_is_not_its_values_is_read_through_torch(disguise):
    source, target = disguise(noise(2**15, 0)), torch.ones(2**15)
    streaming.copy(target, source)
    assert target.tolist() == source.clone().tolist()
