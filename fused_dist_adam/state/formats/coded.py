"""8-bit moments. Note [8-bit moments] in `kernels/low_bit.py` explains the codes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import warn_caller
from ...kernels.low_bit import TO_NEAREST, Codes, code_blocks, decode_moments, encode_moments
from .base import MOMENTS, Copy, Field, StateFormat, Stored, runs

# These are not torch's keys, so that a script which reads `optimizer.state[p]["exp_avg"]` cannot take codes for values.
CODED_KEYS = ("exp_avg_codes", "exp_avg_sq_codes", "moment_headers")
_VALUE_KEYS = MOMENTS[:2]
_FIELDS = (
    Field(torch.int8, "exp_avg"),
    Field(torch.uint8, "exp_avg_sq"),
    Field(torch.int32, "headers", code_blocks),
)


class CodedMoments(StateFormat):
    """There is no code for amsgrad's maximum, so Adam's rule refuses that combination."""

    is_plain = False

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return dict(zip(CODED_KEYS, _FIELDS, strict=True))

    def can_adopt(self, entry: Mapping[str, Any], is_in_order: Callable[[Tensor], bool]) -> bool:
        """The three tensors mean something only together, bit for bit, and in the order in which they were written."""
        if any(key in entry for key in MOMENTS):
            return False
        return not any(key in entry for key in CODED_KEYS) or all(
            isinstance(value := entry.get(key), Tensor) and value.dtype == field.dtype and is_in_order(value)
            for key, field in zip(CODED_KEYS, _FIELDS, strict=True)
        )

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        codes = _codes(stored)
        for run in runs(len(out), codes.headers.device):
            copy(out[run], decode_moments(codes.part(run.start, run.stop))[_VALUE_KEYS.index(key)])

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        """Each moment's codes depend on the other, so both are written even if `values` has only one."""
        codes = _codes(stored)
        device = codes.headers.device
        swamped = torch.zeros((), dtype=torch.bool, device=device)
        for run in runs(len(codes.exp_avg), device):
            part = codes.part(run.start, run.stop)
            moments = {} if len(values) == 2 else dict(zip(_VALUE_KEYS, decode_moments(part), strict=True))
            moments |= {key: value[run].to(device, torch.float32) for key, value in values.items()}
            m, v = moments["exp_avg"], moments["exp_avg_sq"].abs()  # which is not negative, but may be -0.0
            encoded = encode_moments(m, v, torch.full_like(m, TO_NEAREST, dtype=torch.int32))
            for target, source in zip(part, encoded, strict=True):
                target.copy_(source)
            swamped |= ((encoded.exp_avg == 0) & (v > 0) & (m.abs() > v.sqrt())).any()
        if swamped:
            warn_caller(
                "8-bit state could not hold some values of exp_avg, and has set them to zero: a neighbour's exp_avg is "
                "over 100 times the root of its exp_avg_sq. Where you zero exp_avg_sq, zero exp_avg too"
            )


def _codes(stored: Stored) -> Codes:
    return Codes(*(stored[key] for key in CODED_KEYS))
