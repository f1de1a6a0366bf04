"""Master weights, scaled moments and stochastic rounding, in plain torch. The kernels follow these definitions.

Stochastic rounding rounds a value up with a probability that grows with the part that is cut off, so that changes
smaller than one step of its format add up instead of being lost. The random bits are a hash of the step count and of
the element's index in its parameter. So a run repeats bitwise, however it is sharded, and a checkpoint needs no
generator state.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .interface import Master, Precision

SCALE_BLOCK = 128  # elements that share a scale, counted from the start of the fragment
REMAINDER_DTYPES = {Master.REMAINDER: torch.int16, Master.BYTE_REMAINDER: torch.int8}

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_QUIET_NAN = 0x7FC00000
_HALF_BF16_STEP = 0x8000
_HALF_FP16_STEP = 0x1000
_SCALED_EXPONENT = 14  # a block's largest element is stored in [2^14, 2^15), just under fp16's limit
_FP16_SUBNORMAL_STEP = 2.0**-24


def roundable_bits(values: Tensor) -> Tensor:
    """The bits of fp32 values. Rounding them could wrap some NaNs around to zero, so those are replaced."""
    return values.view(torch.int32).masked_fill(values.isnan(), _QUIET_NAN)


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Split fp32 into the nearest bf16, with ties away from zero, and the signed int16 rest of its bits."""
    bits = roundable_bits(master)
    high = (bits + _HALF_BF16_STEP) >> 16
    return high.to(torch.int16).view(torch.bfloat16), (bits - (high << 16)).to(torch.int16)


def narrow_remainder(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the nearest remainder of type `dtype`, int16 or int8, that goes with the same weight."""
    return remainder if dtype == torch.int16 else ((remainder.int() + 0x80) >> 8).clamp_(max=0x7F).to(dtype)


def join_master(weight: Tensor, remainder: Tensor) -> Tensor:
    """Undo `split_master`. A stale remainder that would carry an edited weight past zero or infinity is dropped."""
    if remainder.dtype == torch.int8:
        remainder = remainder.int() << 8
    bits = weight.view(torch.int16).to(torch.int32) << 16
    magnitude = (bits & _MAGNITUDE) + remainder
    in_range = (magnitude >= 0) & (magnitude <= _INFINITY)
    return torch.where(in_range, bits + remainder, bits).view(torch.float32)


def read_master(param: Tensor, master: Tensor | None, precision: Precision) -> Tensor:
    """Return, as a new tensor, the weight that an update would start from: fp32, or fp64 for an fp64 parameter."""
    weight = param.to(torch.promote_types(param.dtype, torch.float32), copy=True)
    if precision.master == Master.NONE:
        return weight
    assert master is not None
    if precision.master in REMAINDER_DTYPES:
        return join_master(param, master)
    unedited = master.to(precision.rounding) == weight
    if precision.rounding == torch.bfloat16:  # the weight may come from a run that kept remainders
        unedited |= split_master(master)[0] == weight
    return torch.where(unedited, master, weight)


def scale_blocks(numel: int) -> int:
    return -(-numel // SCALE_BLOCK)


def new_scales(numel: int, device: torch.device | str) -> Tensor:
    """Return the scales of one fragment: a row each for `exp_avg`, `exp_avg_sq` and `max_exp_avg_sq`."""
    return torch.ones(3, scale_blocks(numel), dtype=torch.float32, device=device)


def decode_moment(stored: Tensor, scales: Tensor) -> Tensor:
    """Return the fp32 values of a flat scaled moment, given its row of scales."""
    return (_as_blocks(stored.float()) * scales[:, None]).flatten()[: stored.numel()]


def encode_moment(values: Tensor, stored: Tensor, scales: Tensor) -> None:
    """Write flat fp32 `values` to `stored` and to its row of `scales`."""
    blocks = _as_blocks(values)
    largest = blocks.abs().nan_to_num(nan=0.0, posinf=0.0).amax(dim=1)
    # Taking the exponent after rounding makes a decoded moment encode to the same bits again.
    exponent = (largest.view(torch.int32) + _HALF_FP16_STEP) >> 23
    scales.copy_(((exponent - _SCALED_EXPONENT).clamp(min=1) << 23).view(torch.float32))
    scaled = (blocks / scales[:, None]).flatten()[: values.numel()]
    stored.copy_(_round_subnormals_outward(scaled) if stored.dtype == torch.float16 else scaled)


def _round_subnormals_outward(values: Tensor) -> Tensor:
    """A second moment that rounded down to zero, or stuck just above it, would inflate its element's steps."""
    magnitude = values.abs()
    outward = (magnitude / _FP16_SUBNORMAL_STEP).ceil() * _FP16_SUBNORMAL_STEP
    return torch.where(magnitude < torch.finfo(torch.float16).smallest_normal, outward.copysign(values), values)


def _as_blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -values.numel() % SCALE_BLOCK)).view(-1, SCALE_BLOCK)


def noise(first_index: int, numel: int, step: Tensor) -> Tensor:
    """Return 32 random bits, as int32, for each of `numel` consecutive elements. The arithmetic wraps around."""
    x = torch.arange(numel, dtype=torch.int32, device=step.device) + _as_int32(first_index)
    x += step.to(torch.int32) * _as_int32(0x9E3779B9)
    x = (x ^ _shifted(x, 16)) * _as_int32(0x85EBCA6B)
    x = (x ^ _shifted(x, 13)) * _as_int32(0xC2B2AE35)
    return x ^ _shifted(x, 16)


def dither_to_bf16(values: Tensor, dither: Tensor) -> Tensor:
    """Round fp32 `values` to bf16, with the low 16 bits of `dither`."""
    return ((roundable_bits(values) + (dither & 0xFFFF)) >> 16).to(torch.int16).view(torch.bfloat16)


def dither_master(master: Tensor, dither: Tensor) -> tuple[Tensor, Tensor]:
    """Round fp32 to 24 bits, with the low 8 bits of `dither`. Return them as a bf16 weight and an int8 remainder."""
    rounded = (roundable_bits(master) + (dither & 0xFF)) & ~0xFF
    weight, remainder = split_master(rounded.view(torch.float32))
    return weight, (remainder >> 8).to(torch.int8)


def _shifted(x: Tensor, count: int) -> Tensor:
    """Shift right with zeros, where torch repeats the sign."""
    return (x >> count) & ((1 << 32 - count) - 1)


def _as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
