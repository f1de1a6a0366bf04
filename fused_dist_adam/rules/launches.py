"""The kernel launches of a step, bound to the addresses that they work on.

State that lives on the host is updated in windows; see Note [Staged state] in state/memory.py.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._platform import torch_private
from ..domain import Domain
from ..kernels import Precision, Update
from ..plan.layout import Fragment
from ..state.memory import Staging
from ..state.param_info import ParamInfo
from ..state.placement import Batch
from . import rule_of
from .base import Piece, Rule

WINDOW_BYTES = 2**25  # large enough that a window's copies outlast the host's work of queueing them
_CUT = 128  # elements; every format's blocks divide it
_ALIGNMENT = 128  # bytes; the kernels' widest loads need aligned tensors

Launch = Callable[[Sequence[Tensor | None], Mapping[Rule, Tensor]], None]  # takes all gradients and all coefficients
Bind = Callable[[Sequence[Piece]], list[Launch]]


class BoundBatch:
    """Usually one launch. Several rules or devices, fp64 parameters, and state on the host need more."""

    def __init__(self, batch: Batch, launches: list[Launch]) -> None:
        self.gathers = batch.gathers
        self._name = batch.name
        self._launches = launches
        # Outside a bucket, a parameter with gaps between its elements is updated in a dense copy.
        self._with_gaps: list[ParamInfo] = [] if batch.gathers else [i for i, _ in batch.fragments if not i.is_dense]

    def update(self, grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        """`grads` has an entry for each parameter."""
        dense = [(info.data, info.unflatten(info.weight)) for info in self._with_gaps if info.weight is not None]
        for data, copy in dense:
            copy.copy_(data)
        with torch_private.profiled("update", self._name):
            for launch in self._launches:
                launch(grads, coefficients)
        for data, copy in dense:
            data.copy_(copy)


class Launches:
    """For gradients of given dtypes. Their tables hold addresses, so any new tensor needs new launches."""

    def __init__(
        self, domain: Domain, grad_dtypes: Sequence[torch.dtype], grad_offset: Callable[[Fragment], int]
    ) -> None:
        infos, backends = domain.infos, domain.backends
        precisions = [_with_gradient(info.precision, grad_dtypes[info.row]) for info in infos]
        backends.prepare([(info.device, precisions[info.row]) for info in infos if info.is_placed])
        rules = [rule_of(group) for group in domain.groups]
        self.rules = list(dict.fromkeys(rules[info.group] for info in infos if info.is_placed))
        is_wide = any(torch.float64 in (precision.param, precision.state) for precision in precisions)
        self.coefficient_dtype = torch.float64 if is_wide else torch.float32
        self.is_staged = domain.state.memory.on_host
        states = [info.fragment_states() for info in infos]

        def piece_of(info: ParamInfo, index: int) -> Piece:
            fragment = info.fragments[index]
            return Piece(info, fragment, states[info.row][index], precisions[info.row], grad_offset(fragment))

        def bind(pieces: Sequence[Piece]) -> list[Launch]:
            alike: dict[tuple[Rule, torch.device], list[Piece]] = {}
            for piece in pieces:
                alike.setdefault((rules[piece.info.group], piece.info.device), []).append(piece)
            launches = []
            for (rule, device), members in alike.items():
                for update, served in rule.bind(members, device, backends):
                    rows = [piece.info.row for piece in served]
                    is_all = len(rows) == len(infos) and rows == list(range(len(infos)))
                    launches.append(_launch(update, rule, None if is_all else rows, device, device != domain.device))
            return launches

        batches = domain.placement.batches(infos, domain.options.gathers_overlap_forward)
        work = [[piece_of(*fragment) for fragment in batch.fragments] for batch in batches]
        bound = _bind_staged(domain, work, bind) if self.is_staged else map(bind, work)
        self.batches = [BoundBatch(batch, launches) for batch, launches in zip(batches, bound, strict=True)]


def _launch(update: Update, rule: Rule, rows: list[int] | None, device: torch.device, is_elsewhere: bool) -> Launch:
    """Hand `update` the gradients of `rows`, or all for None, and its rule's coefficients on `device`."""

    def launch(grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        own = coefficients[rule].to(device) if is_elsewhere else coefficients[rule]
        update(grads if rows is None else [grads[row] for row in rows], own)

    return launch


@functools.cache
def _with_gradient(precision: Precision, dtype: torch.dtype) -> Precision:
    return replace(precision, grad=dtype)


@dataclass
class _Window:
    device: torch.device
    parts: list[tuple[Piece, int, int]] = field(default_factory=list)  # with a start and a stop within the piece
    nbytes: int = 0


def _bind_staged(domain: Domain, batches: Sequence[Sequence[Piece]], bind: Bind) -> list[list[Launch]]:
    """The launches of each batch for state on the host, with the copies. `bind` takes state that is on the device."""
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
            nbytes = kind.size(stop - start) * kind.dtype.itemsize
            places[key] = buffer[offset : offset + nbytes].view(kind.dtype)
            offset += _aligned(nbytes)
            first, last = (kind.size(numel) // kind.planes for numel in (start, stop))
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
    return sum(_aligned(kind.size(numel) * kind.dtype.itemsize) for kind in info.fields.values())


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
