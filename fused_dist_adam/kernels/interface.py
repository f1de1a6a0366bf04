"""What the optimizer asks of a kernel backend.

For each element of an active parameter, with `c` its row of coefficients:

    w = the master weight (see `Master`)
    g = grad * c[GRAD_SCALE] + w * c[L2]
    m = m + (g - m) * c[ONE_MINUS_BETA1]
    v = v * c[BETA2] + g * g * c[ONE_MINUS_BETA2]
    u = max_v = max(max_v, v) under amsgrad, else v
    w = w * c[DECAY] - c[STEP_SIZE] * m / (sqrt(u) * c[INV_SQRT_CORRECTION] + c[EPS])

The last line uses the moments as they are before they are rounded for storage.

That is Adam. Muon orthogonalizes whole matrices in the middle of its update, so it has a formula for each side of that:

    MOMENTUM    g = grad * c[GRAD_SCALE]
                m = m + (g - m) * c[ONE_MINUS_BETA1]
                param = m + (g - m) * c[ONE_MINUS_BETA2]    `param` is a bf16 buffer for this direction
    DESCENT     w = w * c[DECAY] - c[STEP_SIZE] * grad      `grad` is the orthogonalized direction
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Column(enum.IntEnum):
    """Columns of the coefficient matrix, which has one row per parameter."""

    ACTIVE = 0  # 0 leaves the parameter and its state untouched, and its gradient unread
    GRAD_SCALE = 1  # loss scale, clip factor and the sign for `maximize`
    L2 = 2
    DECAY = 3
    ONE_MINUS_BETA1 = 4
    BETA2 = 5
    ONE_MINUS_BETA2 = 6
    STEP_SIZE = 7
    INV_SQRT_CORRECTION = 8
    EPS = 9
    STEP = 10  # the number of this update, from 1 to 2^30. It seeds the stochastic rounding of `precision.py`


class Master(enum.IntEnum):
    """Where the full-precision weight lives. In each mode the model's weight wins if the user has edited it."""

    NONE = 0  # the model's weight itself
    COPY = 1  # an fp32 copy, used while it still rounds to the model's weight
    REMAINDER = 2  # int16 low halves that extend a bf16 weight to fp32
    BYTE_REMAINDER = 3  # int8 that extend a bf16 weight to 24 bits, rounded stochastically; only with 8-bit moments


class Formula(enum.IntEnum):
    """What an update computes. The top of this file has each."""

    ADAM = 0
    MOMENTUM = 1
    DESCENT = 2


@dataclass(frozen=True)
class Precision:
    """A dtype combination, and the formula that uses it. One launch serves all the fragments that share one."""

    param: torch.dtype
    grad: torch.dtype
    state: torch.dtype  # of the moments; int8 stands for the codes of `low_bit.py`
    master: Master
    rounding: torch.dtype  # the weight is written through this type: `param`, or a narrower one with Master.COPY
    scaled: bool = False  # 16-bit moments with a scale factor per block; see `precision.py`
    formula: Formula = Formula.ADAM

    @property
    def is_coded(self) -> bool:
        return self.state == torch.int8

    @property
    def dithers(self) -> bool:
        """Whether the moments are plain bf16, which is rounded stochastically."""
        return self.state == torch.bfloat16 and not self.scaled


@dataclass(frozen=True, slots=True)
class Operands:
    """The tensors of one fragment: flat, contiguous, of one length (0 included) and at any alignment."""

    row: int  # of the coefficient matrix
    precision: Precision
    grad_offset: int  # where the fragment starts in the memory of its gradient tensor, in elements
    param: Tensor
    exp_avg: Tensor | None = None  # each moment is needed only by a formula that has it
    exp_avg_sq: Tensor | None = None
    max_exp_avg_sq: Tensor | None = None
    master: Tensor | None = None
    scales: Tensor | None = None  # as from `precision.new_scales`, or flat, when `precision.scaled`
    headers: Tensor | None = None  # one for each block of codes, when `precision.is_coded`
    first_index: int = 0  # of the fragment's first element in its parameter, for the noise of `precision.py`


@dataclass(frozen=True, slots=True)
class Span:
    """A run of elements in the memory of a tensor, whose norm counts towards `row`."""

    row: int
    dtype: torch.dtype
    offset: int
    numel: int


class Addressed(list[Tensor | None]):
    """Tensors whose addresses the caller has just read, which spares a kernel's launch a pass over them."""

    addresses: list[int]


class Update(Protocol):
    def __call__(self, grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
        """Update every active fragment in place, on the current stream of its device, without a host sync.

        `grads[i]` belongs to fragment `i`. It is dense in any stride order, has the fragment's gradient dtype, and is
        `None` only for an inactive row. It is neither written nor kept. `coefficients` is a contiguous matrix of
        shape `[parameters, len(Column)]` on the device: fp32, or fp64 if any fragment is.
        """


class Norm(Protocol):
    def __call__(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Return a new fp64 `[2, rows]` tensor on the device: sums of squares, and largest magnitudes.

        `tensors[i]` holds span `i`; `None` counts as zeros. A row has at most one span, and is 0 without one. A NaN
        element makes both of its row's results NaN. The result repeats bitwise, and needs no host sync.
        """


class Backend(Protocol):
    name: str

    def prepare_update(self, fragments: Sequence[Operands], device: torch.device) -> Update:
        """Build the chunk table and compile what it needs. The result keeps the fragments' tensors alive."""

    def prepare_norm(self, spans: Sequence[Span], rows: int, device: torch.device) -> Norm:
        """Build the chunk table and compile what it needs."""

    def prepare_sum(self, parts: Tensor, first: int, out: Tensor) -> Callable[[], None]:
        """Return a call that sets `out` to `parts[first] + parts[first + 1] + ...`, wrapping around to `parts[0]`.

        `parts` is `[N, n]` of fp32, bf16 or fp16. `out` is `[n]` of fp32 or bf16, and does not overlap it. Both are
        contiguous and 16-byte aligned, and `n` is a multiple of 8. The additions are in fp32, from left to right, and a
        bf16 result is rounded once. The torch backend also takes an fp64 `out`, and then adds in fp64.

        The call keeps both tensors alive and is bound to their present addresses. It runs on the current stream of
        their device, without a host sync. Preparing uploads nothing, so it may happen while a CUDA graph is captured.
        """
