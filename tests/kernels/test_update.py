"""The update, on every backend, against float64."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_dist_adam.kernels import Master
from fused_dist_adam.kernels.native import CpuBackend

from . import reference
from .conftest import CPU, INTERPRETED
from .harness import (
    BF16,
    FP16,
    FP32,
    PRECISIONS,
    Parameter,
    assert_step_matches_float64,
    bits,
    coefficients_of,
    describe,
    examples,
    precision_of,
    step,
)
from .reference import Settings

# Around a vector, a scale block, a GPU tile and a chunk.
SIZES = st.sampled_from([0, 1, 3, 17, 127, 128, 129, 1000, 1024, 1025, 4095, 4096, 4097, 5300])
SETTINGS = st.builds(
    Settings,
    lr=st.sampled_from([1e-2, 0.0, 1.0]),
    beta1=st.sampled_from([0.9, 0.0, 0.5]),
    beta2=st.sampled_from([0.999, 0.95, 0.0]),
    eps=st.sampled_from([1e-8, 0.1]),
    weight_decay=st.sampled_from([0.1, 0.0]),
    decoupled=st.booleans(),
    grad_scale=st.sampled_from([1.0, -1.0, 0.037]),
    step=st.sampled_from([1, 2, 1000]),
    active=st.sampled_from([True, True, True, False]),
)
ARGUMENTS = st.fixed_dictionaries(
    {
        "precision": st.sampled_from(PRECISIONS),
        "numel": SIZES,
        "amsgrad": st.booleans(),
        "shifts": st.just([0]) | st.lists(st.integers(0, 3), min_size=1, max_size=7),
        "grad_offset": st.sampled_from([0, 64, 5]),
        "seed": st.integers(0, 1000),
    }
)
MODELS = st.lists(st.tuples(ARGUMENTS, SETTINGS), min_size=1, max_size=4)


def test_the_reference_is_torchs_adam():
    for decoupled, kind in [(True, torch.optim.AdamW), (False, torch.optim.Adam)]:
        param = torch.randn(50, dtype=torch.float64)
        state = {"weight": param.clone()} | dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], param * 0)
        optimizer = kind([param], lr=0.01, betas=(0.9, 0.5), eps=0.1, weight_decay=0.3, amsgrad=True)
        for count in range(1, 6):
            param.grad = torch.randn_like(param)
            optimizer.step()
            settings = Settings(beta2=0.5, eps=0.1, weight_decay=0.3, decoupled=decoupled, step=count)
            state = {name: value for name, (value, _) in reference.adam(settings, param.grad, **state).items()}
        torch.testing.assert_close(state["weight"], param, rtol=1e-12, atol=1e-12)


@examples(60)
@given(MODELS)
def test_any_mix_of_tensors_and_settings_matches_float64(backend, model):
    assert_step_matches_float64(backend, [Parameter(**arguments) for arguments, _ in model], [s for _, s in model])


def test_every_dtype_combination_matches_float64(backend):
    chosen = PRECISIONS[::7] if INTERPRETED else PRECISIONS  # still each weight format, gradient and state format
    parameters = [Parameter(precision, 1024 + 133, seed=seed) for seed, precision in enumerate(chosen)]
    assert_step_matches_float64(backend, parameters, [Settings(weight_decay=0.1, step=3)] * len(parameters))


@examples(30)
@given(MODELS)
def test_ranks_on_different_hardware_get_the_same_bits(fused_backend, model):
    results = []
    for backend in fused_backend, CpuBackend(CPU, "portable"):
        parameters = [Parameter(**arguments) for arguments, _ in model]
        step(backend, parameters, [s for _, s in model])
        results.append(torch.cat([parameter.memory() for parameter in parameters]))
    assert torch.equal(*results)


@pytest.mark.parametrize("grad", [BF16, FP32])
@pytest.mark.parametrize("decoupled", [True, False])
def test_zeros_of_both_signs_and_extremes_give_the_same_bits_on_all_hardware(fused_backend, grad, decoupled):
    values = torch.tensor([0.0, -0.0, 1e-40, -1e-40, 0.3, -3e38, torch.inf, torch.nan])
    weights, grads, first, second = torch.cartesian_prod(values, values, values, values.abs()).T.contiguous()
    results = []
    for backend in fused_backend, CpuBackend(CPU, "portable"):
        parameter = Parameter(precision_of(BF16, Master.REMAINDER, grad=grad), len(weights))
        parameter.set_weight(weights)
        parameter.grad.copy_(grads)
        for moment, given_values in zip(parameter.moments.values(), (first, second), strict=True):
            moment.copy_(given_values)
        step(backend, [parameter], [Settings(weight_decay=0.1, decoupled=decoupled)])
        moments = [moment.where(~moment.isnan(), torch.nan) for moment in parameter.moments.values()]  # any NaN will do
        results.append(bits(torch.stack([parameter.weight(), *moments])))
    assert torch.equal(*results)


def test_the_thread_count_changes_no_bit():
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            parameters = [Parameter(precision_of(), numel) for numel in (300_001, 5, 70_000)]
            assert_step_matches_float64(CpuBackend(CPU), parameters, [Settings()] * 3)
            results.append(torch.cat([parameter.memory() for parameter in parameters]))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_a_dtype_combination_takes_one_launch_whatever_its_tensors_settings(fused_backend, monkeypatch):
    launches, launch = [], fused_backend.launch_update
    monkeypatch.setattr(fused_backend, "launch_update", lambda what: (launches.append(what.precision), launch(what)))
    kinds = [precision_of(), precision_of(BF16, Master.REMAINDER)]
    parameters = [Parameter(kinds[index % 2], 9, amsgrad=index % 3 == 0) for index in range(8)]
    assert_step_matches_float64(fused_backend, parameters, [Settings(lr=0.01 * index) for index in range(8)])
    assert launches == kinds


def test_each_step_reads_the_gradients_that_it_is_given(backend):
    used, unused = parameters = [Parameter(precision_of(), 10), Parameter(precision_of(), 10)]
    used.zero_moments()
    untouched = unused.memory()
    update = backend.prepare_update([parameter.operands(row) for row, parameter in enumerate(parameters)], CPU)
    grads = [torch.full((10,), 1.0), torch.full((10,), 3.0)]
    for grad in [*grads, grads[0]]:
        update([grad, None], coefficients_of([Settings(beta1=0.0), Settings(active=False)]))
        assert torch.equal(used.moments["exp_avg"], grad)
    assert torch.equal(unused.memory(), untouched)


@pytest.mark.parametrize(
    "precision",
    [
        precision_of(),
        precision_of(BF16, Master.REMAINDER),
        precision_of(BF16, grad=BF16, state=BF16),
        precision_of(FP16, Master.COPY, grad=FP16, state=FP16, scaled=True),
    ],
    ids=describe,
)
def test_an_overflowed_gradient_is_skipped_or_shows_in_its_own_element_only(backend, precision):
    parameter, clean = Parameter(precision, 200), Parameter(precision, 200)
    parameter.grad[[3, 150]] = torch.tensor([math.inf, math.nan], dtype=precision.grad)
    assert_step_matches_float64(backend, [parameter], [Settings(active=False)])
    for _ in range(2):
        step(backend, [parameter, clean], [Settings()] * 2)
    broken = parameter.param.isnan()
    assert broken.nonzero().flatten().tolist() == [3, 150]
    torch.testing.assert_close(parameter.weight()[~broken], clean.weight()[~broken])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"exp_avg": torch.zeros(7)}, "exp_avg of row 0 must be 8 contiguous"),
        ({"exp_avg_sq": torch.zeros(8, dtype=BF16)}, "exp_avg_sq of row 0 must be 8 contiguous torch.float32"),
        ({"param": torch.zeros(16)[::2]}, "param of row 0 must be 8 contiguous"),
        ({"precision": precision_of(master=Master.COPY)}, "master of row 0"),
        ({"precision": precision_of(master=Master.REMAINDER)}, "do not support"),
    ],
)
def test_operands_that_would_corrupt_memory_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend(CPU).prepare_update([replace(Parameter(precision_of(), 8).operands(0), **change)], CPU)


def test_too_few_gradients_or_coefficients_are_refused():
    parameter = Parameter(precision_of(), 8)
    update = CpuBackend(CPU).prepare_update([parameter.operands(1)], CPU)
    with pytest.raises(ValueError, match="coefficients must be"):
        update([parameter.grad], coefficients_of([Settings()]))
    with pytest.raises(ValueError, match="expected 1 tensors, got 0"):
        update([], coefficients_of([Settings()] * 2))
