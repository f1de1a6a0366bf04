"""Empty, misaligned, permuted and enormous tensors."""

import math

import pytest
import torch

from fused_dist_adam.kernels import Master, Operands, Span, table

from .conftest import CPU, INTERPRETED
from .harness import BF16, FP16, FP32, Parameter, assert_step_matches_float64, coefficients_of, describe, precision_of
from .reference import Settings

HUGE = 2**32 + 5000


def test_an_empty_tensor_at_each_place_in_a_list_leaves_its_neighbours_alone(backend):
    count = 4 if INTERPRETED else 100
    empty = torch.empty(0)
    coefficients = coefficients_of([Settings(lr=1.0, beta1=0.0, beta2=0.0, eps=0.0)] * count)
    for place in range(count):
        weights, exp_avg, exp_avg_sq = memory = torch.zeros(3, count, 4)
        grads = [torch.full((3,), row + 1.0) for row in range(count)]
        fragments = [Operands(row, precision_of(), 0, *memory[:, row, :3]) for row in range(count)]
        grads[place], fragments[place] = empty, Operands(place, precision_of(), 0, *memory[:, place, :0])
        backend.prepare_update(fragments, CPU)(grads, coefficients)
        expected = torch.arange(1.0, count + 1)[:, None] * torch.tensor([1, 1, 1, 0])
        expected[place] = 0
        assert torch.equal(exp_avg, expected) and torch.equal(exp_avg_sq, expected**2)
        assert torch.equal(weights, -expected.sign())


def test_a_rank_with_only_padding_steps_and_has_no_norm(backend):
    assert_step_matches_float64(backend, [Parameter(precision_of(), 0)], [Settings()])
    backend.prepare_update([], CPU)([], coefficients_of([Settings()]))
    assert backend.prepare_norm([], 2, CPU)([]).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    "precision",
    [precision_of(BF16, Master.REMAINDER), precision_of(FP16, Master.COPY, state=FP16, scaled=True)],
    ids=describe,
)
def test_any_one_operand_may_be_a_misaligned_view(backend, precision):
    parameters = [
        Parameter(precision, 1030, amsgrad=True, shifts=[int(index == shifted) for index in range(7)])
        for shifted in range(7)
    ]
    assert_step_matches_float64(backend, parameters, [Settings()] * len(parameters))


@pytest.mark.parametrize(
    "grad", [torch.tensor(3.0), torch.arange(25.0)[1:].view(2, 3, 4).permute(2, 0, 1)], ids=["0-dim", "permuted"]
)
def test_a_gradient_of_any_shape_is_read_in_memory_order(backend, grad):
    parameter = Parameter(precision_of(), grad.numel())
    parameter.zero_moments()
    backend.prepare_update([parameter.operands(0)], CPU)([grad], coefficients_of([Settings(beta1=0.0)]))
    assert torch.equal(parameter.moments["exp_avg"], grad.flatten().sort().values)


@pytest.fixture
def huge(tmp_path):
    """Make tensors of zeros on sparse files: only the pages that are touched take any room."""

    def make(dtype):
        path = tmp_path / "sparse"
        tensor = torch.from_file(str(path), shared=True, size=HUGE, dtype=dtype)
        path.unlink()
        return tensor

    return make


def only_chunks_holding(positions, chunks, size):
    return chunks[sorted({position // size for position in positions})]


def test_chunks_cover_each_element_of_a_huge_tensor_once():
    tensor = torch.empty(HUGE, device="meta")
    small = Parameter(precision_of(), 1).operands(0)
    (chunks,) = table.update_chunks([small, Operands(1, precision_of(), 0, tensor, tensor, tensor), small]).values()
    count = math.ceil(HUGE / table.UPDATE_CHUNK)
    assert torch.equal(chunks[:, 0], torch.tensor([0, *[1] * count, 2], dtype=torch.int32))
    assert torch.equal(chunks[1:-1, 1], torch.arange(count, dtype=torch.int32))


def test_the_update_reaches_past_2_to_the_32_elements(fused_backend, huge, monkeypatch):
    positions = [2**31 - 1, 2**31, 2**32 - 1, 2**32, HUGE - 1]
    launch = fused_backend.launch_update
    monkeypatch.setattr(
        fused_backend,
        "launch_update",
        lambda whole: launch(whole._replace(chunks=only_chunks_holding(positions, whole.chunks, table.UPDATE_CHUNK))),
    )
    grad, param, exp_avg, exp_avg_sq = huge(FP32), huge(BF16), huge(FP32), huge(FP32)
    values = torch.arange(1.0, len(positions) + 1)
    grad[positions] = values
    grad[0] = 9  # where a wrapped offset would land
    precision = precision_of(BF16, Master.REMAINDER)
    update = fused_backend.prepare_update(
        [Operands(0, precision, 0, param, exp_avg, exp_avg_sq, master=huge(torch.int16))], CPU
    )
    update([grad], coefficients_of([Settings(lr=1.0, beta1=0.0, beta2=0.0)]))
    assert torch.equal(exp_avg[positions], values) and torch.equal(exp_avg_sq[positions], values**2)
    assert (param[positions] == -1).all()
    assert exp_avg[0] == 0 and param[0] == 0


def test_the_norm_reaches_past_2_to_the_32_elements(fused_backend, huge, monkeypatch):
    positions = [2**31, HUGE - 1]
    launch = fused_backend.launch_norm

    def launch_some(whole):
        whole.partials.zero_()
        launch(whole._replace(chunks=only_chunks_holding(positions, whole.chunks, table.NORM_CHUNK)))

    monkeypatch.setattr(fused_backend, "launch_norm", launch_some)
    grad = huge(BF16)
    grad[positions] = torch.tensor([3, 4], dtype=BF16)
    assert fused_backend.prepare_norm([Span(0, BF16, 0, HUGE)], 1, CPU)([grad]).tolist() == [[25], [4]]


def test_a_shard_may_start_past_2_to_the_32_elements_of_its_gradient(backend, huge):
    grad = huge(FP32)
    grad[-2:] = torch.tensor([3, 4])
    parameter = Parameter(precision_of(), 2)
    parameter.zero_moments()
    parameter.grad_offset = HUGE - 2
    backend.prepare_update([parameter.operands(0)], CPU)([grad], coefficients_of([Settings(beta1=0.0)]))
    assert parameter.moments["exp_avg"].tolist() == [3, 4]
    assert backend.prepare_norm([Span(0, FP32, HUGE - 2, 2)], 1, CPU)([grad]).tolist() == [[25], [4]]
