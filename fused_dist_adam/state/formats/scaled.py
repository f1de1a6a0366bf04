"""16-bit moments with a scale factor for each run of elements. `kernels/precision.py` defines the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ...kernels.precision import SCALE_BLOCK, decode_moment, encode_moment, scale_blocks
from .base import MOMENTS, Copy, Field, StateFormat, Stored, runs

SCALES = "moment_scales"


class ScaledMoments(StateFormat):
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
