"""Cuts an update into windows, whose state fits a staging buffer. See Note [Staged state] in storage/staging.py."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import Options
from ..plan.layout import Fragment
from ..state.formats import Field, Stored
from ..state.param_info import ParamInfo

WINDOW_BYTES = 2**25  # large enough that a window's copies outlast the host's work of queueing them
_CUT = 128  # elements; every format's blocks divide it
_ALIGNMENT = 128  # bytes; the kernels' widest loads need aligned tensors


class Cutting(NamedTuple):
    """A part of a fragment, and where its state lies in the host's memory."""

    info: ParamInfo
    fragment: Fragment  # the part, as if it were a whole fragment
    stored: dict[str, list[Tensor]]  # for each field, a contiguous view of each of its planes


@dataclass
class Window:
    device: torch.device
    cuttings: list[Cutting] = field(default_factory=list)
    nbytes: int = 0

    def lay_out(self, buffer: Tensor) -> list[dict[str, Tensor]]:
        """The place of each cutting's state in a buffer of bytes."""
        places: list[dict[str, Tensor]] = []
        offset = 0
        for info, fragment, _ in self.cuttings:
            places.append({})
            for key, kind in info.fields.items():
                nbytes = _field_bytes(kind, fragment.numel)
                places[-1][key] = buffer[offset : offset + nbytes].view(kind.dtype)
                offset += _aligned(nbytes)
        return places


def window_bytes(options: Options) -> int:
    return int(min(WINDOW_BYTES, (options.bucket_cap_mb or WINDOW_BYTES) * 2**20))


def cut(fragments: Iterable[tuple[ParamInfo, Fragment, Stored]], capacity: int) -> list[Window]:
    """Fill windows of `capacity` bytes, or of the least that can be cut if that is more."""
    windows: list[Window] = []
    for info, fragment, stored in fragments:
        start = 0
        while start < fragment.numel:
            window = windows[-1] if windows and windows[-1].device == info.device else None
            numel = 0 if window is None else _most_that_fit(info, fragment.numel - start, capacity - window.nbytes)
            if window is None or not numel:
                windows.append(window := Window(info.device))
                numel = _most_that_fit(info, fragment.numel - start, capacity) or min(_CUT, fragment.numel - start)
            window.cuttings.append(_cutting(info, fragment, stored, start, start + numel))
            window.nbytes += _state_bytes(info, numel)
            start += numel
    return windows


def _most_that_fit(info: ParamInfo, numel: int, room: int) -> int:
    if _state_bytes(info, numel) <= room:
        return numel
    return _CUT * bisect.bisect_right(range(_CUT, numel, _CUT), room, key=functools.partial(_state_bytes, info))


def _cutting(info: ParamInfo, fragment: Fragment, stored: Stored, start: int, stop: int) -> Cutting:
    """`start` and `stop` are counted from the start of the fragment, as are the blocks of its state."""
    views = {}
    for key, kind in info.fields.items():
        first, last = (_length(kind, numel) // kind.planes for numel in (start, stop))
        views[key] = [plane[first:last] for plane in stored[key].view(kind.planes, -1)]
    part = fragment._replace(start=fragment.start + start, stop=fragment.start + stop, offset=fragment.offset + start)
    return Cutting(info, part, views)


def _state_bytes(info: ParamInfo, numel: int) -> int:
    return sum(_aligned(_field_bytes(kind, numel)) for kind in info.fields.values())


def _field_bytes(kind: Field, numel: int) -> int:
    return _length(kind, numel) * kind.dtype.itemsize


def _length(kind: Field, numel: int) -> int:
    return kind.length(numel) if kind.length else numel


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
