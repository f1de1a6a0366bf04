"""The formats in which optimizer state is stored. A new one needs a class here, and its arithmetic in the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._platform.cuda import is_asynchronous
from ..errors import Problem
from ..kernels import Master, Precision
from ..kernels.low_bit import TO_NEAREST, Codes, code_blocks, decode_moments, encode_moments
from ..kernels.precision import (
    REMAINDER_DTYPES,
    SCALE_BLOCK,
    decode_moment,
    encode_moment,
    join_master,
    narrow_remainder,
    scale_blocks,
    split_master,
)

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")  # Adam's
MASTER = "master_param"
REMAINDER = "param_remainder"
SCALES = "moment_scales"
CODED_KEYS = ("exp_avg_codes", "exp_avg_sq_codes", "moment_headers")
ENCODED_KEYS = (REMAINDER, SCALES, *CODED_KEYS)  # fields, which neither a script nor a checkpoint sees
# Elements converted at once, which bounds the temporaries. A GPU needs many to outweigh the cost of its launches.
_CPU_RUN, _GPU_RUN = 2**16, 2**22

Stored = Mapping[str, Tensor]  # one fragment's fields, flat
Copy = Callable[[Tensor, Tensor], object]  # like `Tensor.copy_`, but it may finish later


class Unrepresentable(ValueError):
    """A format cannot hold the values that it was given."""


class Field(NamedTuple):
    """One stored tensor."""

    dtype: torch.dtype
    operand: str  # the attribute of `kernels.Operands` that it is passed as
    length: Callable[[int], int] | None = None  # for a fragment of so many elements, if it is not one for each
    planes: int = 1  # a fragment's part is so many equal runs, each of which covers all its elements

    def size(self, numel: int) -> int:
        """Its number of entries, for a fragment of `numel` elements."""
        return self.length(numel) if self.length else numel


class StateFormat:
    """How a parameter's moments, or its master weight, lie in memory.

    A format stores *fields*, which the kernels work on. They stand for *values*: plain floats, one for each element,
    under torch's keys. Checkpoints and `optimizer.state` show values, so any format loads the checkpoint of any other.

    This class stores each value as it is, under its own key. Its subclasses encode them.
    """

    is_plain = True
    may_refuse = False  # whether `write` can raise `Unrepresentable`

    def __init__(self, value_dtype: torch.dtype = torch.float32) -> None:
        self.value_dtype = value_dtype

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        """The tensors that hold the values of `keys`."""
        return {key: Field(self.value_dtype, key) for key in keys}

    def is_zero(self, stored: Stored) -> bool:
        """Whether all values are zero. `stored` has only this format's fields."""
        return not any(map(torch.count_nonzero, stored.values()))

    def reset(self, key: str, field: Tensor, weights: Callable[[], Tensor]) -> None:
        """Put a field into its state before the first step. `weights` returns this rank's elements of the weight."""
        field.zero_()

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        """Decode one value of a fragment into `out`, through `copy`. `weights` returns the fragment's weights."""
        copy(out, stored[key])

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        """Encode some or all values of a fragment. They may be on any device, or be the stored tensors themselves."""
        for key, value in values.items():
            stored[key].copy_(value)


class StateSchema:
    """What an update rule stores for each parameter, beside the step count and the master weight that all rules have.

    A *moment* is any value that a rule keeps for each element, such as Adam's `exp_avg`. It starts at zero.
    """

    moments: tuple[str, ...] = ()  # all that a parameter can have. It always has the first
    squares: tuple[str, ...] = ()  # those of them that cannot be negative

    def moments_of(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """Those that the parameters of a group have, with its present settings."""
        return self.moments

    def format(self, precision: Precision) -> StateFormat:
        """How they are stored. It may raise a `ValueError`, whose text follows the parameter's name."""
        if precision.is_coded or precision.scaled:
            raise ValueError("has an update rule without 8-bit or scaled state; give it to an optimizer without that")
        return StateFormat(precision.state)


def runs(numel: int, device: torch.device) -> Iterator[slice]:
    """Cut a fragment into the parts that `device` converts at once."""
    length = _GPU_RUN if is_asynchronous(device) else _CPU_RUN
    return (slice(start, start + length) for start in range(0, numel, length))


class ScaledMoments(StateFormat):
    """16-bit moments with a scale factor for each run of elements. `kernels/precision.py` defines the arithmetic."""

    is_plain = False

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        scales = Field(torch.float32, "scales", lambda numel: len(MOMENTS) * scale_blocks(numel), planes=len(MOMENTS))
        return {key: Field(self._dtype, key) for key in keys} | {SCALES: scales}

    def is_zero(self, stored: Stored) -> bool:
        return super().is_zero({key: field for key, field in stored.items() if key != SCALES})

    def reset(self, key: str, field: Tensor, weights: Callable[[], Tensor]) -> None:
        field.fill_(1 if key == SCALES else 0)

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        for run in runs(len(out), stored[key].device):
            copy(out[run], decode_moment(stored[key][run], _scales(stored, key, run)))

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        for key, value in values.items():
            for run in runs(len(value), stored[key].device):
                floats = value[run].to(stored[key].device, torch.float32)
                encode_moment(floats, stored[key][run], _scales(stored, key, run))


def _scales(stored: Stored, key: str, run: slice) -> Tensor:
    return stored[SCALES].view(len(MOMENTS), -1)[MOMENTS.index(key), run.start // SCALE_BLOCK : run.stop // SCALE_BLOCK]


class CodedMoments(StateFormat):
    """8-bit moments. Note [8-bit moments] in `kernels/low_bit.py` explains the codes.

    There is no code for amsgrad's maximum, so Adam's rule refuses that combination.
    """

    is_plain = False
    may_refuse = True
    _FIELDS = (
        Field(torch.int8, "exp_avg"),
        Field(torch.uint8, "exp_avg_sq"),
        Field(torch.int32, "headers", code_blocks),
    )

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return dict(zip(CODED_KEYS, self._FIELDS, strict=True))

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        codes = _codes(stored)
        for run in runs(len(out), codes.headers.device):
            copy(out[run], decode_moments(codes.part(run.start, run.stop))[MOMENTS.index(key)])

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        """Each moment's codes depend on the other, so both are written even if `values` has only one."""
        codes = _codes(stored)
        device = codes.headers.device
        swamped = torch.zeros((), dtype=torch.bool, device=device)
        for run in runs(len(codes.exp_avg), device):
            part = codes.part(run.start, run.stop)
            moments = {} if len(values) == 2 else dict(zip(MOMENTS[:2], decode_moments(part), strict=True))
            moments |= {key: value[run].to(device, torch.float32) for key, value in values.items()}
            m, v = moments["exp_avg"], moments["exp_avg_sq"].abs()  # which is not negative, but may be -0.0
            encoded = encode_moments(m, v, torch.full_like(m, TO_NEAREST, dtype=torch.int32))
            for target, source in zip(part, encoded, strict=True):
                target.copy_(source)
            swamped |= ((encoded.exp_avg == 0) & (v > 0) & (m.abs() > v.sqrt())).any()
        if swamped:
            raise Unrepresentable(Problem.BAD_CODES.value.format("a parameter"))


def _codes(stored: Stored) -> Codes:
    return Codes(*(stored[key] for key in CODED_KEYS))


class NoMaster(StateFormat):
    """The model's weight is its own master. `kernels.Master` says how an update uses this and the next two."""

    is_plain = False

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return {}

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        copy(out, weights())


class MasterCopy(StateFormat):
    """An fp32 copy of the weight."""

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return {MASTER: Field(torch.float32, "master")}

    def reset(self, key: str, field: Tensor, weights: Callable[[], Tensor]) -> None:
        field.copy_(weights())


class MasterRemainder(StateFormat):
    """The low bits that extend a bf16 weight: an int16 makes it fp32, and an int8 gives it 24 bits."""

    is_plain = False

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return {REMAINDER: Field(self._dtype, "master")}

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        high = weights()
        for run in runs(len(out), high.device):
            copy(out[run], join_master(high[run], stored[REMAINDER][run]))

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        remainders = stored[REMAINDER]
        for run in runs(len(remainders), remainders.device):
            _, exact = split_master(values[MASTER][run].to(remainders.device, torch.float32))
            remainders[run] = narrow_remainder(exact, self._dtype)


class Formats(NamedTuple):
    """The two formats of one parameter."""

    moments: StateFormat
    master: StateFormat

    def holding(self, key: str) -> StateFormat:
        """The format of a value or a field."""
        return self.master if key in (MASTER, REMAINDER) else self.moments

    def value_keys(self, moments: tuple[str, ...]) -> tuple[str, ...]:
        """What a checkpoint holds of a parameter that has these moments."""
        return moments if isinstance(self.master, NoMaster) else (*moments, MASTER)

    def fields(self, moments: tuple[str, ...]) -> dict[str, Field]:
        return self.moments.fields(moments) | self.master.fields([MASTER])


def formats_for(schema: StateSchema, precision: Precision) -> Formats:
    if precision.master in REMAINDER_DTYPES:
        return Formats(schema.format(precision), MasterRemainder(REMAINDER_DTYPES[precision.master]))
    master = MasterCopy() if precision.master == Master.COPY else NoMaster(precision.param)
    return Formats(schema.format(precision), master)
