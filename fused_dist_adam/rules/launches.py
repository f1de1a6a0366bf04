"""The kernel launches of a step, bound to the addresses that they work on.

State that lives on the host is updated in windows; see Note [Staged state] in state/memory.py.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
from .base import Launch, Piece, Rule, Task

WINDOW_BYTES = 2**25  # large enough that a window's copies outlast the host's work of queueing them
_CUT = 128  # elements; every format's blocks divide it
_ALIGNMENT = 128  # bytes; the kernels' widest loads need aligned tensors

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
        rules, placed = [rule_of(group) for group in domain.groups], [info for info in infos if info.is_placed]
        backends.prepare(
            [(info.device, each) for info in placed for each in rules[info.group].precisions(precisions[info.row])]
        )
        self.rules = list(dict.fromkeys(rules[info.group] for info in placed))
        bound_to = ((at, rules[at], rules[at].bound_to(group)) for at, group in enumerate(domain.groups))
        self._bound_to = [entry for entry in bound_to if entry[2]]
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
        schedules = [
            rule.schedule(
                domain, batches, [[piece for piece in own if rules[piece.info.group] is rule] for own in work]
            )
            for rule in self.rules
        ]
        self.nbytes = sum(schedule.nbytes for schedule in schedules)
        tasks = [[task for schedule in schedules for task in schedule.tasks[at]] for at in range(len(batches))]
        bound = iter(_bind_tasks(domain, [task for own in tasks for task in own], bind))
        self.batches = [
            BoundBatch(batch, [launch for _ in own for launch in next(bound)])
            for batch, own in zip(batches, tasks, strict=True)
        ]

    def serve(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the hyperparameters that were built into them are as they were."""
        return not self._bound_to or all(rule.bound_to(groups[at]) == then for at, rule, then in self._bound_to)


def _bind_tasks(domain: Domain, tasks: Sequence[Task], bind: Bind) -> list[list[Launch]]:
    """The launches of each."""
    work = [() if callable(task) else task for task in tasks]
    bound = _bind_staged(domain, work, bind) if domain.state.memory.on_host else map(bind, work)
    return [[task] if callable(task) else launches for task, launches in zip(tasks, bound, strict=True)]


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


def _bind_staged(domain: Domain, tasks: Sequence[Sequence[Piece]], bind: Bind) -> list[list[Launch]]:
    """The launches of each task for state on the host, with the copies. `bind` takes state that is on the device."""
    capacity = int(min(WINDOW_BYTES, (domain.options.bucket_cap_mb or WINDOW_BYTES) * 2**20))
    windows = [_cut([piece for piece in task if piece.stored], capacity) for task in tasks]
    in_order = [window for of_task in windows for window in of_task]
    bound: dict[int, Launch] = {}
    with torch.inference_mode(False):
        for device in dict.fromkeys(window.device for window in in_order):
            staging, here = domain.state.memory.staging(device), [each for each in in_order if each.device == device]
            buffers = staging.reserve([window.nbytes for window in here])
            for number, (window, buffer) in enumerate(zip(here, buffers, strict=True)):
                bound[id(window)] = _bind_window(staging, number, window, buffer, bind)
    stateless = (bind([piece for piece in task if not piece.stored]) for task in tasks)
    return [[*(bound[id(window)] for window in of_task), *next(stateless)] for of_task in windows]


def _bind_window(staging: Staging, number: int, window: _Window, buffer: Tensor, bind: Bind) -> Launch:
    """Lay the window's state out in a buffer of bytes, and bind the kernels to that."""
    on_host: list[Tensor] = []
    staged: list[Tensor] = []
    pieces, offset = [], 0
    for piece, start, stop in window.parts:
        places = {}
        for key, stored in piece.stored.items():
            kind = piece.info.fields[key]
            nbytes = kind.size(stop - start) * kind.dtype.itemsize
            places[key] = buffer[offset : offset + nbytes].view(kind.dtype)
            offset += _aligned(nbytes)
            first, last = (kind.size(numel) // kind.planes for numel in (start, stop))
            on_host += [plane[first:last] for plane in stored.view(kind.planes, -1)]
            staged += places[key].view(kind.planes, -1).unbind()
        pieces.append(piece.cut(start, stop, places))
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
            numel = 0 if window is None else _most_that_fit(piece, stop - start, capacity - window.nbytes)
            if window is None or not numel:
                windows.append(window := _Window(info.device))
                numel = _most_that_fit(piece, stop - start, capacity) or min(_CUT, stop - start)
            window.parts.append((piece, start, start + numel))
            window.nbytes += _state_bytes(piece, numel)
            start += numel
    return windows


def _most_that_fit(piece: Piece, numel: int, room: int) -> int:
    if _state_bytes(piece, numel) <= room:
        return numel
    return _CUT * bisect.bisect_right(range(_CUT, numel, _CUT), room, key=functools.partial(_state_bytes, piece))


def _state_bytes(piece: Piece, numel: int) -> int:
    kinds = (piece.info.fields[key] for key in piece.stored)
    return sum(_aligned(kind.size(numel) * kind.dtype.itemsize) for kind in kinds)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
