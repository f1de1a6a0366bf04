"""The three places where a full-precision weight can live. `kernels.Master` says how an update uses each."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...kernels.precision import join_master, split_master
from .base import MASTER, Copy, Field, StateFormat, Stored, runs

REMAINDER = "param_remainder"


class NoMaster(StateFormat):
    """The model's weight itself."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.value_dtype = dtype

    def value_keys(self, amsgrad: bool) -> tuple[str, ...]:
        return ()

    def fields(self, amsgrad: bool) -> dict[str, Field]:
        return {}

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        copy(out, weights())


class MasterCopy(StateFormat):
    """An fp32 copy."""

    is_plain = True
    value_dtype = torch.float32

    def value_keys(self, amsgrad: bool) -> tuple[str, ...]:
        return (MASTER,)

    def fields(self, amsgrad: bool) -> dict[str, Field]:
        return {MASTER: Field(torch.float32, "master")}

    def reset(self, key: str, field: Tensor, weights: Callable[[], Tensor]) -> None:
        field.copy_(weights())


class MasterRemainder(StateFormat):
    """The low 16 bits that extend a bf16 weight to fp32."""

    value_dtype = torch.float32

    def value_keys(self, amsgrad: bool) -> tuple[str, ...]:
        return (MASTER,)

    def fields(self, amsgrad: bool) -> dict[str, Field]:
        return {REMAINDER: Field(torch.int16, "master")}

    def read(self, key: str, stored: Stored, weights: Callable[[], Tensor], out: Tensor, copy: Copy) -> None:
        high = weights()
        for run in runs(len(out), high.device):
            copy(out[run], join_master(high[run], stored[REMAINDER][run]))

    def write(self, values: Mapping[str, Tensor], stored: Stored) -> None:
        remainders = stored[REMAINDER]
        for run in runs(len(remainders), remainders.device):
            remainders[run] = split_master(values[MASTER][run].to(remainders.device, torch.float32))[1]
