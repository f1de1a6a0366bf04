"""The three places where a full-precision weight can live. `kernels.Master` says how an update uses each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.precision import join_master, narrow_remainder, split_master
from .base import MASTER, Copy, Field, StateFormat, Stored, runs

REMAINDER = "param_remainder"


class NoMaster(StateFormat):
    """The model's weight itself."""

    is_plain = False

    def fields(self, keys: Sequence[str]) -> dict[str, Field]:
        return {}

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        copy(out, weights())


class MasterCopy(StateFormat):
    """An fp32 copy."""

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

    def can_adopt(self, entry: Mapping[str, Any], is_in_order: Callable[[Tensor], bool]) -> bool:
        """The two widths count in different units."""
        other = torch.int8 if self._dtype == torch.int16 else torch.int16
        return getattr(entry.get(REMAINDER), "dtype", None) != other

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        high = weights()
        for run in runs(len(out), high.device):
            copy(out[run], join_master(high[run], stored[REMAINDER][run]))

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        remainders = stored[REMAINDER]
        for run in runs(len(remainders), remainders.device):
            _, exact = split_master(values[MASTER][run].to(remainders.device, torch.float32))
            remainders[run] = narrow_remainder(exact, self._dtype)
