"""Master weights and scaled moments: what survives a step, and what the extra bits are for."""

import math

import pytest
import torch

from fused_dist_adam.kernels import Master
from fused_dist_adam.kernels.precision import decode_moment, encode_moment, join_master, new_scales, split_master

from .conftest import CPU, INTERPRETED
from .harness import (
    BF16,
    FP16,
    FP32,
    WEIGHT_FORMATS,
    Parameter,
    bits,
    coefficients_of,
    describe,
    precision_of,
    split,
    step,
)
from .reference import Settings

REMAINDERS = precision_of(BF16, Master.REMAINDER)
WITH_MASTER = [precision_of(*format) for format in WEIGHT_FORMATS if format[1] != Master.NONE]
# Zero, 1.0, an odd one, the largest, and each with a sign.
HIGH_HALVES = [sign | high for sign in (0, 0x8000) for high in (0x0000, 0x3F80, 0x3F81, 0x7F7F)]


def masters_with(low_halves):
    return (torch.tensor(HIGH_HALVES)[:, None] * 2**16 + low_halves).flatten().to(torch.int32).view(FP32)


def step_at_zero_lr(backend, parameter):
    parameter.zero_moments()
    parameter.grad.zero_()
    step(backend, [parameter], [Settings(lr=0.0)])


def train(backend, parameter, all_settings, grads):
    update = backend.prepare_update([parameter.operands(0)], CPU)
    for row, grad in zip(coefficients_of(all_settings), grads, strict=True):
        update([grad], row[None])


def test_split_then_join_is_exact_for_every_low_half():
    master = masters_with(torch.arange(2**16))
    weight, remainder = split_master(master)
    assert torch.equal(bits(join_master(weight, remainder)), bits(master))
    not_a_tie = bits(master) % 2**16 != 2**15
    assert torch.equal(bits(weight)[not_a_tie], bits(master.to(BF16))[not_a_tie])


def test_every_low_half_survives_a_step(backend):
    edges = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    master = masters_with(torch.cat([edges, torch.arange(0, 2**16, 127)]) if INTERPRETED else torch.arange(2**16))
    parameter = Parameter(REMAINDERS, len(master))
    parameter.set_weight(master)
    step_at_zero_lr(backend, parameter)
    assert torch.equal(bits(parameter.weight()), bits(master))


def test_any_weight_joins_any_remainder_as_in_the_reference(backend):
    highs = torch.tensor([0, 1, 0x3F80, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF])
    pairs = torch.cartesian_prod(torch.cat([highs, highs + 0x8000]), torch.tensor([0, 1, 0x7FFF, 0x8000, 0xFFFF]))
    weights, remainders = pairs.repeat(5, 1).to(torch.int16).unbind(1)  # each in a full stride, and some in the tail
    parameter = Parameter(REMAINDERS, len(weights))
    parameter.param.copy_(weights.view(BF16))
    parameter.master.copy_(remainders)
    expected = split_master(join_master(parameter.param, parameter.master))
    step_at_zero_lr(backend, parameter)
    assert torch.equal(bits(parameter.param), bits(expected[0]))
    assert torch.equal(parameter.master, expected[1])


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_weights_are_widened_and_rounded_as_torch_does(backend, dtype):
    every_value = torch.arange(2**16).to(torch.int16).view(dtype)[:: 61 if INTERPRETED else 1]
    values = every_value[every_value.isfinite()]
    ties = (values.double() + (bits(values) + 1).view(dtype).double()).div(2).float()
    ties = ties[ties.isfinite()]
    master = torch.cat([ties, (bits(ties) - 1).view(FP32), (bits(ties) + 1).view(FP32), torch.tensor([65520.0, 1e38])])
    plain, copied = (
        Parameter(precision_of(dtype), len(values)),
        Parameter(precision_of(dtype, Master.COPY), len(master)),
    )
    plain.param.copy_(values)
    copied.set_weight(master)
    for parameter in plain, copied:
        step_at_zero_lr(backend, parameter)
    assert torch.equal(bits(plain.param), bits(values))
    assert torch.equal(bits(copied.master), bits(master))
    assert torch.equal(bits(copied.param), bits(master.to(dtype)))


@pytest.mark.parametrize("precision", WITH_MASTER, ids=describe)
def test_edited_weights_survive_a_step(backend, precision):
    edits = torch.tensor([0.0, -0.0, 1.0, -96.0, math.inf, -math.inf]).repeat(20)
    parameter = Parameter(precision, len(edits))
    parameter.param.copy_(edits)
    step_at_zero_lr(backend, parameter)
    assert torch.equal(bits(parameter.param.float()), bits(edits))
    assert not parameter.weight().isnan().any()


def test_a_master_copy_is_kept_whichever_way_its_tie_was_rounded(backend):
    master = masters_with(torch.tensor([0x8000]))
    for weight in master.to(BF16), split(master)[0]:
        parameter = Parameter(precision_of(BF16, Master.COPY), len(master))
        parameter.master.copy_(master)
        parameter.param.copy_(weight)
        step_at_zero_lr(backend, parameter)
        assert torch.equal(bits(parameter.master), bits(master))


@pytest.mark.parametrize("master", [Master.REMAINDER, Master.COPY])
def test_steps_too_small_for_bf16_add_up(backend, master):
    steps = 10 if INTERPRETED else 1000
    parameter = Parameter(precision_of(BF16, master), 1)
    parameter.set_weight(torch.ones(1))
    parameter.zero_moments()
    all_settings = [Settings(lr=0.01 / steps, step=count + 1) for count in range(steps)]
    train(backend, parameter, all_settings, [torch.ones(1)] * steps)
    assert parameter.weight().item() == pytest.approx(0.99, abs=1e-4)
    assert parameter.param.item() == torch.tensor(0.99, dtype=BF16).item()


def test_scaled_fp16_moments_track_fp32_where_plain_ones_underflow(backend):
    steps = 6 if INTERPRETED else 50
    block_sizes = torch.tensor([1e-5, 1e-7, 1e-9]).repeat_interleave(128)
    grads = torch.randn(steps, len(block_sizes), generator=torch.Generator().manual_seed(0)) * block_sizes

    def weights_after_training(state, scaled):
        parameter = Parameter(precision_of(state=state, scaled=scaled), len(block_sizes))
        parameter.param.zero_()
        parameter.zero_moments()
        train(backend, parameter, [Settings(eps=1e-12, step=count + 1) for count in range(steps)], grads)
        return parameter.param

    exact = weights_after_training(FP32, False)
    assert (weights_after_training(FP16, True) - exact).norm() < 0.003 * exact.norm()
    assert (weights_after_training(FP16, False) - exact).norm() > 0.3 * exact.norm()


def test_a_second_moment_beside_a_huge_one_does_not_vanish(backend):
    parameter = Parameter(precision_of(state=FP16, scaled=True), 2)
    parameter.zero_moments()
    parameter.grad.copy_(torch.tensor([1e6, 1e-6]))
    step(backend, [parameter], [Settings()])
    assert parameter.moment("exp_avg_sq")[1] > 0


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_scaled_moment_keeps_its_value_through_a_checkpoint(backend, dtype):
    parameter = Parameter(precision_of(state=dtype, scaled=True), 1000)
    parameter.zero_moments()
    parameter.grad.mul_(torch.logspace(-15, 15, 1000))
    step(backend, [parameter], [Settings()])
    for row, (name, stored) in enumerate(parameter.moments.items()):
        saved = decode_moment(stored, parameter.scales[row])
        assert torch.equal(saved.double(), parameter.moment(name))
        loaded, scales = torch.empty_like(stored), new_scales(1000, CPU)[row]
        encode_moment(saved, loaded, scales)
        assert torch.equal(decode_moment(loaded, scales), saved)
