"""Stochastic rounding, in plain torch. The kernels follow these definitions.

A value is rounded up with a probability that grows with the part that is cut off, so that changes smaller than one step
of its format add up instead of being lost. The random bits are a hash of the step count and of the element's index in
its parameter. So a run repeats bitwise, however it is sharded, and a checkpoint needs no generator state.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .precision import roundable_bits, split_master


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
