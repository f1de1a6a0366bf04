"""Moments as ordinary floats."""

from __future__ import annotations

import torch

from .base import MOMENTS, Field, StateFormat


class PlainMoments(StateFormat):
    is_plain = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.value_dtype = dtype

    def value_keys(self, amsgrad: bool) -> tuple[str, ...]:
        return MOMENTS[: 2 + amsgrad]

    def fields(self, amsgrad: bool) -> dict[str, Field]:
        return {key: Field(self.value_dtype, key) for key in self.value_keys(amsgrad)}
