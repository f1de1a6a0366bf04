"""The update of state that lives on the host, in windows that fit a staging buffer.

See Note [Staged state] in state/staging.py.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..domain import Domain
from ..state.formats import Field
from ..state.memory import Staging
from ..state.param_info import ParamInfo
from .base import Piece, Rule

WINDOW_BYTES = 2**25  # large enough that a window's copies outlast the host's work of queueing them
_CUT = 128  # elements; every format's blocks divide it
_ALIGNMENT = 128  # bytes; the kernels' widest loads need aligned tensors

Launch = Callable[[Sequence[Tensor | None], Mapping[Rule, Tensor]], None]  # takes all gradients and all coefficients
Bind = Callable[[Sequence[Piece]], list[Launch]]


@dataclass
class _Window:
    device: torch.device
    parts: list[tuple[Piece, int, int]] = field(default_factory=list)  # with a start and a stop within the piece
    nbytes: int = 0


def bind_staged(domain: Domain, batches: Sequence[Sequence[Piece]], bind: Bind) -> list[list[Launch]]:
    """The launches of each batch, with their copies. `bind` makes the launches for state that is on the device."""
    capacity = int(min(WINDOW_BYTES, (domain.options.bucket_cap_mb or WINDOW_BYTES) * 2**20))
    windows = [_cut(batch, capacity) for batch in batches]
    in_order = [window for of_batch in windows for window in of_batch]
    bound: dict[int, Launch] = {}
    with torch.inference_mode(False):
        for device in dict.fromkeys(window.device for window in in_order):
            staging, here = domain.state.memory.staging(device), [each for each in in_order if each.device == device]
            buffers = staging.reserve([window.nbytes for window in here])
            for number, (window, buffer) in enumerate(zip(here, buffers, strict=True)):
                bound[id(window)] = _bind_window(staging, number, window, buffer, bind)
    return [[bound[id(window)] for window in of_batch] for of_batch in windows]


def _bind_window(staging: Staging, number: int, window: _Window, buffer: Tensor, bind: Bind) -> Launch:
    """Lay the window's state out in a buffer of bytes, and bind the kernels to that."""
    on_host: list[Tensor] = []
    staged: list[Tensor] = []
    pieces, offset = [], 0
    for (info, fragment, stored, precision, grad_offset), start, stop in window.parts:
        places = {}
        for key, kind in info.fields.items():
            nbytes = _field_bytes(kind, stop - start)
            places[key] = buffer[offset : offset + nbytes].view(kind.dtype)
            offset += _aligned(nbytes)
            first, last = (_length(kind, numel) // kind.planes for numel in (start, stop))
            on_host += [plane[first:last] for plane in stored[key].view(kind.planes, -1)]
            staged += places[key].view(kind.planes, -1).unbind()
        part = fragment._replace(
            start=fragment.start + start, stop=fragment.start + stop, offset=fragment.offset + start
        )
        pieces.append(Piece(info, part, places, precision, grad_offset + start))
    rows, launches = [piece.info.row for piece in pieces], bind(pieces)

    def launch_staged(grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        if any(grads[row] is not None for row in rows):  # otherwise nothing would change, so nothing need travel
            staging.bring(number, staged, on_host)
            for launch in launches:
                launch(grads, coefficients)
            staging.send_back(number, staged, on_host)

    return launch_staged


def _cut(pieces: Iterable[Piece], capacity: int) -> list[_Window]:
    """Fill windows of `capacity` bytes, or of the least that can be cut if that is more."""
    windows: list[_Window] = []
    for piece in pieces:
        info, start, stop = piece.info, 0, piece.fragment.numel
        while start < stop:
            window = windows[-1] if windows and windows[-1].device == info.device else None
            numel = 0 if window is None else _most_that_fit(info, stop - start, capacity - window.nbytes)
            if window is None or not numel:
                windows.append(window := _Window(info.device))
                numel = _most_that_fit(info, stop - start, capacity) or min(_CUT, stop - start)
            window.parts.append((piece, start, start + numel))
            window.nbytes += _state_bytes(info, numel)
            start += numel
    return windows


def _most_that_fit(info: ParamInfo, numel: int, room: int) -> int:
    if _state_bytes(info, numel) <= room:
        return numel
    return _CUT * bisect.bisect_right(range(_CUT, numel, _CUT), room, key=functools.partial(_state_bytes, info))


def _state_bytes(info: ParamInfo, numel: int) -> int:
    return sum(_aligned(_field_bytes(kind, numel)) for kind in info.fields.values())


def _field_bytes(kind: Field, numel: int) -> int:
    return _length(kind, numel) * kind.dtype.itemsize


def _length(kind: Field, numel: int) -> int:
    return kind.length(numel) if kind.length else numel


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
