"""The tables that the Triton, CUDA and CPU kernels share. `csrc/table.h` has the same layout as C++ structs.

A launch gets one row of int64 for each fragment or span, the chunks to work on, and the addresses of the gradients.
Only those addresses can change from step to step.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .interface import Formula, Master, Operands, Precision, Span
from .low_bit import code_blocks
from .precision import REMAINDER_DTYPES, scale_blocks

UPDATE_CHUNK = 4096
NORM_CHUNK = 16384
SUM_CHUNK = 4096
SUM_VECTOR = 8  # elements that a GPU thread of the sum reads at once: 128 bits of bf16
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
STATE_CODES = DTYPE_CODES | {torch.int8: 3}
MASTER_DTYPES = {Master.NONE: None, Master.COPY: torch.float32, **REMAINDER_DTYPES}


class FragmentField(enum.IntEnum):
    NUMEL = 0
    ROW = 1
    GRAD_OFFSET = 2  # in bytes
    PARAM = 3  # from here to HEADERS they are addresses, or 0
    MASTER = 4
    EXP_AVG = 5
    EXP_AVG_SQ = 6
    MAX_EXP_AVG_SQ = 7
    SCALES = 8
    HEADERS = 9
    FIRST_INDEX = 10


class SpanField(enum.IntEnum):
    NUMEL = 0
    ROW = 1
    OFFSET = 2  # in bytes
    DTYPE = 3
    FIRST_CHUNK = 4


@functools.cache
def format_code(precision: Precision) -> int:
    """Pack a dtype combination as `Format` in `csrc/table.h` reads it."""
    param, grad, rounding = (DTYPE_CODES[dtype] for dtype in (precision.param, precision.grad, precision.rounding))
    state = STATE_CODES[precision.state]
    dtypes = param | grad << 2 | state << 4 | precision.master << 6 | rounding << 8 | precision.scaled << 10
    return dtypes | precision.formula << 11


def fragment_table(fragments: Sequence[Operands], device: torch.device) -> Tensor:
    rows = [_fragment_row(fragment, device) for fragment in fragments]
    return torch.from_numpy(np.array(rows, dtype=np.int64).reshape(-1, len(FragmentField)))


def update_chunks(fragments: Sequence[Operands]) -> dict[Precision, Tensor]:
    """Return the chunks of each launch. A dtype combination without elements gets no launch."""
    members: dict[Precision, list[int]] = {}
    for index, fragment in enumerate(fragments):
        if fragment.param.numel():
            members.setdefault(fragment.precision, []).append(index)
    for precision in members:
        _check_precision(precision)
    return {
        precision: _chunks(owners, [fragments[index].param.numel() for index in owners], UPDATE_CHUNK)
        for precision, owners in members.items()
    }


def span_table(spans: Sequence[Span], rows: int) -> Tensor:
    table, first_chunk = [], 0
    for span in spans:
        if not 0 <= span.row < rows or span.dtype not in DTYPE_CODES:
            raise ValueError(f"{span} needs a row below {rows}, and a dtype among {list(DTYPE_CODES)}")
        table.append((span.numel, span.row, span.offset * span.dtype.itemsize, DTYPE_CODES[span.dtype], first_chunk))
        first_chunk += -(-span.numel // NORM_CHUNK)
    return torch.from_numpy(np.array(table, dtype=np.int64).reshape(-1, len(SpanField)))


def norm_chunks(spans: Sequence[Span]) -> Tensor:
    return _chunks(range(len(spans)), [span.numel for span in spans], NORM_CHUNK)


def sum_arguments(parts: Tensor, first: int, out: Tensor) -> tuple[int, ...]:
    """Return `SumArgs` of `csrc/table.h`. The sum needs no table."""
    if not (
        parts.shape[1:] == out.shape == (out.numel(),)
        and 0 <= first < len(parts)
        and parts.dtype in DTYPE_CODES
        and out.dtype in (torch.float32, torch.bfloat16)
        and parts.device == out.device
        and parts.is_contiguous()
        and out.is_contiguous()
        and out.numel() % SUM_VECTOR == parts.data_ptr() % 16 == out.data_ptr() % 16 == 0
    ):
        given = [
            f"{t.dtype} {list(t.shape)} (strides {t.stride()}, at {t.data_ptr():#x} on {t.device})"
            for t in (parts, out)
        ]
        raise ValueError(
            f"cannot sum {given[0]} from part {first} into {given[1]}. The kernel needs [N, n] of {list(DTYPE_CODES)} "
            f"and [n] of fp32 or bf16, contiguous and 16-byte aligned on one device, with n a multiple of {SUM_VECTOR}"
        )
    vectors = out.numel() // SUM_VECTOR
    return (
        parts.data_ptr(),
        DTYPE_CODES[parts.dtype],
        len(parts),
        first,
        vectors,
        out.data_ptr(),
        DTYPE_CODES[out.dtype],
    )


def _chunks(owners: Sequence[int], numels: Sequence[int], size: int) -> Tensor:
    """Return an int32 pair for each chunk: its owner, and its index among that owner's chunks."""
    counts = -(-np.array(numels, dtype=np.int64) // size)
    indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return torch.from_numpy(np.stack([np.repeat(owners, counts), indices], axis=1).astype(np.int32))


def _check_precision(precision: Precision) -> None:
    known = {precision.param, precision.grad, precision.rounding} <= DTYPE_CODES.keys()
    narrows = precision.param == torch.float32
    splits = precision.param == torch.bfloat16 or precision.master not in REMAINDER_DTYPES
    if precision.is_coded:
        fits = precision.master != Master.REMAINDER and not precision.scaled
    else:
        fits = precision.master != Master.BYTE_REMAINDER and precision.state in DTYPE_CODES
    if precision.formula != Formula.ADAM:
        fits = fits and not precision.is_coded and not precision.scaled
    if precision.formula == Formula.MOMENTUM:
        fits = fits and (precision.param, precision.master) == (torch.bfloat16, Master.NONE)
    if not (known and splits and fits and (narrows or precision.rounding == precision.param)):
        raise ValueError(f"the fused kernels do not support {precision}")


def _fragment_row(fragment: Operands, device: torch.device) -> tuple[int, ...]:
    """The kernels trust these addresses, so this is the last place where a mistake is an error and not a crash."""
    precision, numel = fragment.precision, fragment.param.numel()

    def address(name: str, dtype: torch.dtype | None, length: int = numel) -> int:
        tensor: Tensor | None = getattr(fragment, name)
        if dtype is None:
            return 0
        if (
            tensor is None
            or (tensor.dtype, tensor.numel(), tensor.device) != (dtype, length, device)
            or not tensor.is_contiguous()
        ):
            raise ValueError(f"{name} of row {fragment.row} must be {length} contiguous {dtype} elements on {device}")
        return tensor.data_ptr()

    def moment(name: str, dtype: torch.dtype, is_needed: bool) -> int:
        return address(name, dtype) if is_needed or getattr(fragment, name) is not None else 0

    if precision.is_coded and fragment.max_exp_avg_sq is not None:
        raise ValueError(f"row {fragment.row} has 8-bit moments, which have no max_exp_avg_sq")
    return (
        numel,
        fragment.row,
        fragment.grad_offset * precision.grad.itemsize,
        address("param", precision.param),
        address("master", MASTER_DTYPES[precision.master]),
        moment("exp_avg", precision.state, precision.formula != Formula.DESCENT),
        moment("exp_avg_sq", torch.uint8 if precision.is_coded else precision.state, precision.formula == Formula.ADAM),
        moment("max_exp_avg_sq", precision.state, is_needed=False),
        address("scales", torch.float32 if precision.scaled else None, 3 * scale_blocks(numel)),
        address("headers", torch.int32 if precision.is_coded else None, code_blocks(numel)),
        fragment.first_index,
    )
