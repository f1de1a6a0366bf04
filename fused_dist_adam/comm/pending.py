"""An operation in flight, and the wait for it: which lets signal handlers run, is watched, and explains its failure."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work

from .._platform import torch_private
from .interruptible import CollectiveWait, Errand, wait_for_errands
from .stalls import report, watchdog
from .stalls.progress import Stall

_CPU = torch.device("cpu")
_UNUSED_TAG = 0x0AD9FFFF

_blocks: dict[int, bool] = {}  # by the id of a group
_unfinished: dict[object, ProcessGroup] = {}  # the waits that are blocked, or that an exception has left


class Pending:
    """An operation in flight. Its tensors must be left alone until `wait` has returned."""

    __slots__ = ("_work", "label", "number")

    def __init__(self, work: Work, label: str, number: int) -> None:
        self._work = work
        self.label = label
        self.number = number

    def wait(self) -> None:
        """On a GPU this orders the current stream after the operation, and does not block the host.

        It may be called again, also after an exception has left it.
        """
        self._work.wait()


class Blocking(Pending):
    """An operation of gloo on a CPU. See Note [Waiting for gloo] in interruptible.py."""

    __slots__ = ("_group", "_operation", "_waiter")

    def __init__(
        self, work: Work, label: str, number: int, operation: str, group: ProcessGroup, is_ordinary: bool
    ) -> None:
        self._work, self.label, self.number = work, label, number
        self._operation, self._group = operation, group
        self._waiter: CollectiveWait | Errand | None = CollectiveWait(work) if is_ordinary else None

    def wait(self) -> None:
        if self._waiter is None:
            self._waiter = Errand(self._work.wait)
        _block(self._waiter, self._operation, self.label, self._group)

    @staticmethod
    def all_of(operations: Sequence[Blocking]) -> Callable[[], None]:
        """One wait in place of theirs, for sends and receives on one group. It wakes the other thread only once."""
        if not operations:
            return lambda: None
        works, label, group = [each._work for each in operations], operations[0].label, operations[0]._group
        errand = Errand(lambda: [work.wait() for work in works])
        return lambda: _block(errand, "send and receive", label, group)


def blocks_host(group: ProcessGroup) -> bool:
    """Whether waiting for a CPU tensor on this group is gloo's blocking wait."""
    try:
        return _blocks[id(group)]
    except KeyError:
        weakref.finalize(group, _blocks.pop, id(group), None).atexit = False
        return _blocks.setdefault(id(group), torch_private.backend_for(group, _CPU) in watchdog.BLOCKING_BACKENDS)


def call_blocking(call: Callable[[], object], operation: str, label: str, group: ProcessGroup) -> None:
    """Make a call of torch's that blocks the host on any backend."""
    if blocks_host(group):
        _block(Errand(call), operation, label, group)
    else:
        with _noted(operation, label, group):
            call()


def raise_explained(error: BaseException, operation: str, label: str, group: ProcessGroup) -> NoReturn:
    with _noted(operation, label, group) as stall:
        _raise_explained(error, stall, group)


def _block(waiter: CollectiveWait | Errand, operation: str, label: str, group: ProcessGroup) -> None:
    _unfinished[waiter] = group
    if waiter.wait_a_moment() and waiter.failure is None:
        _unfinished.pop(waiter, None)
        return
    with _noted(operation, label, group) as stall:
        while not waiter.wait_a_moment():
            pass
        _unfinished.pop(waiter, None)
        if waiter.failure is not None:
            _raise_explained(waiter.failure, stall, group)


@contextmanager
def _noted(operation: str, label: str, group: ProcessGroup) -> Iterator[Stall]:
    """Show the watchdog that this thread is waiting."""
    if (progress := watchdog.progress_of.get(id(group))) is None:
        yield Stall(f"waiting for {label} ({operation})", time.monotonic())
        return
    stall = Stall(report.waiting(progress.position, torch_private.in_backward(), operation, label), time.monotonic())
    try:
        progress.blocked[stall] = stall
        yield stall
    finally:
        progress.blocked.pop(stall, None)


def note_foreign_wait(operation: str, label: str, group: ProcessGroup) -> Callable[[], None]:
    """Show the watchdog a wait in another party's code, until the result is called or dropped."""
    notice = ExitStack()
    notice.enter_context(_noted(operation, label, group))  # a generator that is dropped runs its `finally`
    return notice.close


def _raise_explained(error: BaseException, stall: Stall, group: ProcessGroup) -> NoReturn:
    if type(error) is not RuntimeError and not isinstance(error, dist.DistError):  # such as an object's, in pickle
        raise error
    places = None
    if (progress := watchdog.progress_of.get(id(group))) is not None:
        if progress.last_seen is None:  # a broken group fails again at each use, and one roll call is enough
            progress.last_seen = watchdog.inquire(progress, progress.oldest_blocked() or stall) or ""
        places = progress.last_seen
    raise type(error)(report.failure(stall.place, places, str(error))) from error


@atexit.register
def _end_unfinished_waits() -> None:
    """Else the exit would last until the group's timeout. A receive that times out closes the group's connections."""
    for group in set(_unfinished.values()):
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1, device=_CPU)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    wait_for_errands(seconds=5)


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_unfinished.clear)  # the connections are the parent's
