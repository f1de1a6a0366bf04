"""The sum of the peers' parts of a gradient message, in Triton.

Every argument is a plain integer and none is specialised, so one compiled kernel serves all messages.
"""

import triton
import triton.language as tl

from . import table
from .triton_formats import BF16, FP16, FP32, narrow, widen

_CHUNK = tl.constexpr(table.SUM_CHUNK)
_VECTOR = tl.constexpr(table.SUM_VECTOR)


@triton.jit(do_not_specialize=["parts", "dtype", "count", "first", "vectors", "out", "out_dtype"])
def sum_kernel(
    parts: tl.int64,
    dtype: tl.int32,
    count: tl.int32,
    first: tl.int32,
    vectors: tl.int64,
    out: tl.int64,
    out_dtype: tl.int32,
) -> None:
    numel = vectors.to(tl.int64) * _VECTOR  # as a product, it tells the compiler that the mask never splits a vector
    start = tl.program_id(0).to(tl.int64) * _CHUNK
    mask = start + tl.arange(0, _CHUNK) < numel
    if dtype == FP32:
        _store(out, start, mask, out_dtype, _sum(parts, start, mask, count, first, numel, FP32))
    elif dtype == BF16:
        _store(out, start, mask, out_dtype, _sum(parts, start, mask, count, first, numel, BF16))
    else:
        _store(out, start, mask, out_dtype, _sum(parts, start, mask, count, first, numel, FP16))


@triton.jit
def _sum(
    parts: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    numel: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    total = widen(tl.load(_pointers(parts, first * numel + start, DTYPE), mask), DTYPE)
    part = tl.where(first + 1 < count, first + 1, 0)
    while part != first:
        total += widen(tl.load(_pointers(parts, part * numel + start, DTYPE), mask), DTYPE)
        part = tl.where(part + 1 < count, part + 1, 0)
    return total


@triton.jit
def _store(out: tl.tensor, start: tl.tensor, mask: tl.tensor, dtype: tl.tensor, total: tl.tensor) -> None:
    if dtype == FP32:
        tl.store(_pointers(out, start, FP32), total, mask)
    else:
        tl.store(_pointers(out, start, BF16), narrow(total, BF16), mask)


@triton.jit
def _pointers(address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == FP32:
        first = (address + start * 4).to(tl.pointer_type(tl.float32))
    else:
        first = (address + start * 2).to(tl.pointer_type(tl.int16))
    return tl.multiple_of(first, 16) + tl.arange(0, _CHUNK)
