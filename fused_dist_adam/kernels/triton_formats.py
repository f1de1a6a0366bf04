"""Tiles in memory, and the storage formats of `precision.py`, as Triton functions.

bf16 is handled as int16 bits throughout, because Triton's interpreter rounds and widens it unlike a GPU.
"""

import torch
import triton
import triton.language as tl

from . import precision, table

FP32 = tl.constexpr(table.DTYPE_CODES[torch.float32])
BF16 = tl.constexpr(table.DTYPE_CODES[torch.bfloat16])
FP16 = tl.constexpr(table.DTYPE_CODES[torch.float16])
INT8 = tl.constexpr(table.STATE_CODES[torch.int8])
INT16 = tl.constexpr(len(table.STATE_CODES))

SCALE_BLOCK = tl.constexpr(precision.SCALE_BLOCK)
TILE = tl.constexpr(1024)  # elements that a program holds at a time, as rows of one scale block each
ALIGNMENT = tl.constexpr(16)  # bytes; only a tile of tensors that start at a multiple of this may go without a mask

_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_SIGN = tl.constexpr(-0x80000000)
_HIGH_HALF = tl.constexpr(-0x10000)
_INFINITY = tl.constexpr(0x7F800000)
_QUIET_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def tile_offsets(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE // SCALE_BLOCK)[:, None] * SCALE_BLOCK + tl.arange(0, SCALE_BLOCK)[None, :]


@triton.jit
def tile_mask(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """For a tile of SIZE elements that may be incomplete or misaligned."""
    return tile_offsets(SIZE) < (end - start).to(tl.int32)


@triton.jit
def _pointers(address: tl.tensor, start: tl.tensor, mask: tl.tensor | None, DTYPE: tl.constexpr) -> tl.tensor:
    # A hint marks the operation that made the pointer, so each access makes its own: a shared pointer would carry
    # the hint into the path for misaligned tensors.
    if DTYPE == FP32:
        first = (address + start * 4).to(tl.pointer_type(tl.float32))
    elif DTYPE == INT8:
        first = (address + start).to(tl.pointer_type(tl.int8))
    else:
        first = (address + start * 2).to(tl.pointer_type(tl.int16))
    if mask is None:
        # Promising four elements of every type gives all tensors one layout, so no data moves between threads.
        first = tl.multiple_of(first, 16 if DTYPE == FP32 else 4 if DTYPE == INT8 else 8)
        offsets = tile_offsets(TILE)
    else:
        offsets = tile_offsets(mask.shape[0] * SCALE_BLOCK)
    return first + offsets


@triton.jit
def load(address: tl.tensor, start: tl.tensor, mask: tl.tensor | None, DTYPE: tl.constexpr) -> tl.tensor:
    """Read the tile at element `start` as fp32 (integers as int32). No mask means that it is whole and aligned."""
    if mask is None:
        stored = tl.load(_pointers(address, start, mask, DTYPE))
    else:
        stored = tl.load(_pointers(address, start, mask, DTYPE), mask, other=0)
    return widen(stored, DTYPE)


@triton.jit
def widen(stored: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == FP32:
        values = stored
    elif DTYPE == BF16:
        values = from_bits(stored.to(tl.int32) << 16)
    elif DTYPE == FP16:
        values = stored.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = stored.to(tl.int32)
    return values


@triton.jit
def store(address: tl.tensor, start: tl.tensor, mask: tl.tensor | None, DTYPE: tl.constexpr, values: tl.tensor) -> None:
    stored = narrow(values, DTYPE)
    tl.store(_pointers(address, start, mask, DTYPE), stored, mask)


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == FP32:
        stored = values
    elif DTYPE == BF16:
        stored = (to_bits(round_to(values, BF16)) >> 16).to(tl.int16)
    elif DTYPE == FP16:
        stored = values.to(tl.float16).to(tl.int16, bitcast=True)
    elif DTYPE == INT8:
        stored = values.to(tl.int8)
    else:
        stored = values.to(tl.int16)
    return stored


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order, with NaN on top."""
    return to_bits(values) & _MAGNITUDE


@triton.jit
def roundable_bits(values: tl.tensor) -> tl.tensor:
    """Rounding on the bits could carry a NaN over to zero or infinity."""
    return tl.where(magnitude_bits(values) > _INFINITY, _QUIET_NAN, to_bits(values))


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the nearest values of DTYPE, with ties to even, as fp32."""
    if DTYPE == BF16:
        bits = roundable_bits(values)
        values = from_bits((bits + 0x7FFF + ((bits >> 16) & 1)) & _HIGH_HALF)
    elif DTYPE == FP16:
        values = values.to(tl.float16).to(tl.float32)
    return values


@triton.jit
def split_weight(master: tl.tensor) -> tl.tensor:
    """The bf16 part of a master weight, with ties away from zero. The rest is the low half of `roundable_bits`."""
    return from_bits((roundable_bits(master) + 0x8000) & _HIGH_HALF)


@triton.jit
def join_master(weight: tl.tensor, remainder: tl.tensor) -> tl.tensor:
    magnitude = magnitude_bits(weight) + remainder
    return from_bits(to_bits(weight) + tl.where((magnitude >= 0) & (magnitude <= _INFINITY), remainder, 0))


@triton.jit
def encode_moment(values: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile divided by its rows' scales, and those scales."""
    magnitude = magnitude_bits(values)
    largest = tl.max(tl.where(magnitude < _INFINITY, magnitude, 0), axis=1)
    scale_bits = tl.maximum(((largest + 0x1000) >> 23) - 14, 1) << 23
    scaled = values * from_bits((254 << 23) - scale_bits)[:, None]
    if DTYPE == FP16:  # subnormals round away from zero
        size = from_bits(magnitude_bits(scaled))
        outward = to_bits(tl.ceil(size * 2.0**24) * 2.0**-24) | (to_bits(scaled) & _SIGN)
        scaled = tl.where(size < 2.0**-14, from_bits(outward), scaled)
    return scaled, from_bits(scale_bits)
