"""The formats in which optimizer state is stored. A new one needs a file here, and its arithmetic in the kernels."""

from __future__ import annotations

from typing import NamedTuple

from ...kernels import Master, Precision
from ...kernels.precision import REMAINDER_DTYPES
from .base import MASTER, MOMENTS, Field, StateFormat, StateSchema, Stored, runs
from .coded import CODED_KEYS, CodedMoments
from .masters import REMAINDER, MasterCopy, MasterRemainder, NoMaster
from .scaled import SCALES, ScaledMoments

__all__ = [
    "CODED_KEYS",
    "ENCODED_KEYS",
    "MASTER",
    "MOMENTS",
    "REMAINDER",
    "CodedMoments",
    "Field",
    "Formats",
    "ScaledMoments",
    "StateFormat",
    "StateSchema",
    "Stored",
    "formats_for",
    "runs",
]

ENCODED_KEYS = (REMAINDER, SCALES, *CODED_KEYS)  # in `optimizer.state`, but never in a checkpoint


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
