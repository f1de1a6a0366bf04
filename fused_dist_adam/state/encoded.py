"""Between a format's fields and the values that they stand for, for all of a rank's fragments of one parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..plan.layout import Fragment
from .formats import StateFormat, Stored
from .param_info import ParamInfo


class Encoded:
    """It keeps its tensors when the parameter gets others, as a plain tensor that was taken out of the state does."""

    def __init__(self, info: ParamInfo, format: StateFormat, fields: Mapping[str, Tensor]) -> None:
        self._info = info
        self._format = format
        self._fields = dict(fields)
        self._fragments = list(info.fragments)
        self._lengths = {key: info.field_lengths(info.fields[key]) for key in fields}
        self.device = next(iter(fields.values())).device

    def read(self, key: str) -> Tensor:
        """This rank's elements of a value, flat. It is a copy, unless the format stores the value as it is."""
        if self._format.is_plain:
            return self._fields[key]
        numel = sum(fragment.numel for fragment in self._fragments)
        flat = torch.empty(numel, dtype=self._format.value_dtype, device=self.device)
        for fragment, run, stored in self._by_fragment(self._fields):
            weights = lambda: self._info.current_weights(fragment).to(self.device)  # noqa: B023, E731
            self._format.read(key, stored, weights, flat[run], Tensor.copy_)
        return flat

    def write(self, values: Mapping[str, Tensor]) -> None:
        """Store flat values. If the format cannot hold them, it raises `Unrepresentable` and changes nothing."""
        fields = self._fields
        if self._format.may_refuse:
            fields = {key: field.clone() for key, field in fields.items()}
        for _, run, stored in self._by_fragment(fields):
            self._format.write({key: value[run] for key, value in values.items()}, stored)
        for key in fields if self._format.may_refuse else ():
            self._fields[key].copy_(fields[key])

    def _by_fragment(self, fields: Stored) -> Iterator[tuple[Fragment, slice, Stored]]:
        parts = {key: field.split(self._lengths[key]) for key, field in fields.items() if self._fragments}
        start = 0
        for index, fragment in enumerate(self._fragments):
            yield fragment, slice(start, start + fragment.numel), {key: each[index] for key, each in parts.items()}
            start += fragment.numel
