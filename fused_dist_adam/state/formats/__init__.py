"""The formats in which optimizer state is stored. A new one needs a file here, and its arithmetic in the kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...kernels import Master, Precision
from ...kernels.precision import REMAINDER_DTYPES
from .base import MASTER, MOMENTS, Field, StateFormat, Stored, runs
from .coded import CODED_KEYS, CodedMoments
from .masters import REMAINDER, MasterCopy, MasterRemainder, NoMaster
from .plain import PlainMoments
from .scaled import SCALES, ScaledMoments

__all__ = [
    "CODED_KEYS",
    "ENCODED_KEYS",
    "MASTER",
    "MOMENTS",
    "OUR_KEYS",
    "REMAINDER",
    "Field",
    "Formats",
    "StateFormat",
    "Stored",
    "formats_for",
    "runs",
]

ENCODED_KEYS = (REMAINDER, SCALES, *CODED_KEYS)  # in `optimizer.state`, but never in a checkpoint
OUR_KEYS = ("step", *MOMENTS, MASTER, *ENCODED_KEYS)  # any other key of `optimizer.state[p]` is the script's


class Formats(NamedTuple):
    """The two formats of one parameter."""

    moments: StateFormat
    master: StateFormat

    def holding(self, key: str) -> StateFormat:
        """The format of a value or a field."""
        return self.master if key in (MASTER, REMAINDER) else self.moments

    def value_keys(self, amsgrad: bool) -> tuple[str, ...]:
        return self.moments.value_keys(amsgrad) + self.master.value_keys(amsgrad)

    def fields(self, amsgrad: bool) -> dict[str, Field]:
        return self.moments.fields(amsgrad) | self.master.fields(amsgrad)


@functools.cache
def formats_for(precision: Precision) -> Formats:
    floats = ScaledMoments if precision.scaled else PlainMoments
    masters: dict[Master, StateFormat] = {Master.NONE: NoMaster(precision.param), Master.COPY: MasterCopy()}
    masters |= {master: MasterRemainder(dtype) for master, dtype in REMAINDER_DTYPES.items()}
    return Formats(CodedMoments() if precision.is_coded else floats(precision.state), masters[precision.master])
