"""The multi-tensor norm in Triton: a program for each chunk, then one for each span.

Atomics would save the second launch, but add up the chunks in a different order each time.
"""

import triton
import triton.language as tl

from . import table
from .table import SpanField
from .triton_formats import (
    ALIGNMENT,
    BF16,
    FP16,
    FP32,
    SCALE_BLOCK,
    TILE,
    from_bits,
    load,
    magnitude_bits,
    tile_mask,
)

_CHUNK = tl.constexpr(table.NORM_CHUNK)

_FIELDS = tl.constexpr(len(SpanField))
_NUMEL = tl.constexpr(SpanField.NUMEL.value)
_ROW = tl.constexpr(SpanField.ROW.value)
_OFFSET = tl.constexpr(SpanField.OFFSET.value)
_DTYPE = tl.constexpr(SpanField.DTYPE.value)
_FIRST_CHUNK = tl.constexpr(SpanField.FIRST_CHUNK.value)


@triton.jit(do_not_specialize=["spans", "chunks", "tensors", "partials"])
def norm_kernel(spans: tl.tensor, chunks: tl.tensor, tensors: tl.tensor, partials: tl.tensor) -> None:
    """Write each chunk's sum of squares, and the bits of its largest magnitude, to `partials`."""
    pair = tl.program_id(0).to(tl.int64) * 2
    owner = tl.load(chunks + pair).to(tl.int64)
    span = spans + owner * _FIELDS
    tensor = tl.load(tensors + owner)
    start = tl.load(chunks + pair + 1).to(tl.int64) * _CHUNK
    end = tl.where(tensor == 0, start, tl.minimum(start + _CHUNK, tl.load(span + _NUMEL)))
    address = tensor + tl.load(span + _OFFSET)
    dtype = tl.load(span + _DTYPE)
    if dtype == FP32:
        squares, largest = _norm_of(address, start, end, FP32)
    elif dtype == BF16:
        squares, largest = _norm_of(address, start, end, BF16)
    else:
        squares, largest = _norm_of(address, start, end, FP16)
    tl.store(partials + pair, squares)
    tl.store(partials + pair + 1, largest.to(tl.float64))


@triton.jit
def _norm_of(address: tl.tensor, start: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    squares = tl.zeros((TILE // SCALE_BLOCK, SCALE_BLOCK), tl.float64)
    largest = tl.zeros((TILE // SCALE_BLOCK, SCALE_BLOCK), tl.int32)
    aligned = (address & (ALIGNMENT - 1)) == 0
    while aligned & (start + 2 * TILE <= end):  # one load at a time would leave the memory bus idle
        first, second = load(address, start, None, DTYPE), load(address, start + TILE, None, DTYPE)
        squares, largest = _accumulate(squares, largest, first)
        squares, largest = _accumulate(squares, largest, second)
        start += 2 * TILE
    while start < end:
        values = load(address, start, tile_mask(start, end, TILE), DTYPE)
        squares, largest = _accumulate(squares, largest, values)
        start += TILE
    return tl.sum(tl.sum(squares, axis=1), axis=0), tl.max(tl.max(largest, axis=1), axis=0)


@triton.jit
def _accumulate(squares: tl.tensor, largest: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wide = values.to(tl.float64)  # the square of an fp32 number is exact in fp64, and can neither overflow nor vanish
    return squares + wide * wide, tl.maximum(largest, magnitude_bits(values))


@triton.jit(do_not_specialize=["spans", "partials", "all_squares", "all_largest"])
def finish_norm_kernel(spans: tl.tensor, partials: tl.tensor, all_squares: tl.tensor, all_largest: tl.tensor) -> None:
    span = spans + tl.program_id(0).to(tl.int64) * _FIELDS
    chunk = tl.load(span + _FIRST_CHUNK)
    end = chunk + (tl.load(span + _NUMEL) + (_CHUNK - 1)) // _CHUNK
    squares = tl.zeros((TILE,), tl.float64)
    largest = tl.zeros((TILE,), tl.int32)
    while chunk < end:
        indices = chunk + tl.arange(0, TILE)
        squares += tl.load(partials + indices * 2, indices < end, other=0)
        largest = tl.maximum(largest, tl.load(partials + indices * 2 + 1, indices < end, other=0).to(tl.int32))
        chunk += TILE
    row = tl.load(span + _ROW)
    tl.store(all_squares + row, tl.sum(squares, axis=0))
    tl.store(all_largest + row, from_bits(tl.max(largest, axis=0)).to(tl.float64))
