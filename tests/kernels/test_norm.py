"""The multi-tensor norm, on every backend, against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_dist_adam.kernels import Span
from fused_dist_adam.kernels.native import CpuBackend

from . import reference
from .conftest import CPU
from .harness import BF16, DTYPES, FP32, examples

SPANS = st.tuples(
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1, 31, 33, 1024, 2049, 16383, 16384, 16385, 35000]),
    st.sampled_from([0, 1, 3, 64]),
    st.sampled_from([True, True, False]),
)


def norm_of(backend, tensor):
    return backend.prepare_norm([Span(0, tensor.dtype, 0, tensor.numel())], 1, CPU)([tensor]).flatten().tolist()


@examples(40)
@given(st.lists(SPANS, max_size=4), st.integers(0, 1000))
def test_any_list_of_tensors_matches_float64_and_repeats_bitwise(backend, descriptions, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = len(descriptions) + 1
    spans, tensors, expected = [], [], torch.zeros(2, rows, dtype=torch.float64)
    for index, (dtype, numel, offset, present) in enumerate(descriptions):
        tensor = torch.full((offset + numel + 40,), math.nan, dtype=dtype)  # a stray read poisons the result
        values = tensor[offset : offset + numel].copy_(torch.randn(numel, generator=generator))
        spans.append(Span(rows - 1 - index, dtype, offset, numel))
        tensors.append(tensor if present else None)
        if present:
            expected[:, spans[-1].row] = torch.tensor(reference.norm(values), dtype=torch.float64)
    norm = backend.prepare_norm(spans, rows, CPU)
    result = norm(tensors)
    torch.testing.assert_close(result, expected, rtol=1e-13, atol=0)
    assert torch.equal(norm(tensors), result)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_inf_or_nan_anywhere_shows(backend, dtype):
    for position in 0, 2100:
        tensor = torch.ones(2101, dtype=dtype)
        tensor[position] = -math.inf
        assert norm_of(backend, tensor) == [math.inf, math.inf]
        tensor[position - 1] = math.nan
        assert all(map(math.isnan, norm_of(backend, tensor)))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("value", [2.0**127, 2.0**-130])
def test_huge_and_tiny_gradients_neither_overflow_nor_vanish(backend, dtype, value):
    assert norm_of(backend, torch.full((100,), -value, dtype=dtype)) == [100 * value**2, value]


@pytest.mark.parametrize("dtype", DTYPES)
def test_processors_and_thread_counts_agree_bitwise(dtype):
    tensor, threads, results = torch.randn(1_000_003).pow(3).to(dtype), torch.get_num_threads(), set()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results |= {tuple(norm_of(CpuBackend(CPU, isa), tensor)) for isa in CpuBackend(CPU).isas}
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 1
