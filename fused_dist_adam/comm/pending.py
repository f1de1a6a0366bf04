"""An operation in flight, and the wait for it: which lets signal handlers run, is watched, and explains its failure."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work

from .._platform import process_groups, torch_private
from .interruptible import MOMENT, CollectiveWait, Errand, is_from_backend, wait_for_errands
from .notes import notes_on, progress_on
from .progress import CAUSES, Stall, waiting

_UNUSED_TAG = 0x0AD9FFFF

_unfinished: dict[object, ProcessGroup] = {}  # the waits that are blocked, or that an exception has left


class Pending(Protocol):
    """An operation in flight. Its tensors must be left alone until `wait` has returned.

    On a GPU it is torch's own `Work`, which keeps those tensors alive. So drop it after the wait.
    """

    def wait(self) -> None:
        """On a GPU this orders the current stream after the operation, and does not block the host.

        It may be called again, also after an exception has left it.
        """


class Blocking:
    """A collective of gloo on a CPU. See Note [Waiting for gloo] in interruptible.py."""

    __slots__ = ("_errand", "_group", "_label", "_operation", "_work")

    def __init__(self, work: Work, operation: str, label: str, group: ProcessGroup) -> None:
        self._work, self._operation, self._label, self._group = work, operation, label, group
        self._errand = Errand(work.wait) if operation == "reduce-scatter" else None

    def wait(self) -> None:
        if self._errand is not None:
            _block(self._errand, self._operation, self._label, self._group)
            return
        _unfinished[self] = self._group
        try:
            self._work.wait(MOMENT)
        except RuntimeError as error:
            if not is_from_backend(error):
                raise
        else:
            _unfinished.pop(self, None)
            return
        _block(CollectiveWait(self._work), self._operation, self._label, self._group, key=self)  # slow, or failed


class Message:
    """A send or a receive of gloo."""

    __slots__ = ("_errand", "_operation", "group", "label", "work")

    def __init__(self, work: Work, operation: str, label: str, group: ProcessGroup) -> None:
        self.work, self._operation, self.label, self.group = work, operation, label, group
        self._errand: Errand | None = None

    def wait(self) -> None:
        self._errand = self._errand or _errand_for([self])
        _block(self._errand, self._operation, self.label, self.group)


def wait_for_all(messages: Sequence[Message]) -> Callable[[], None]:
    """One wait in place of theirs, for sends and receives on one group. It wakes the other thread only once."""
    if not messages:
        return lambda: None
    errand, label, group = _errand_for(messages), messages[0].label, messages[0].group
    return lambda: _block(errand, "send and receive", label, group)


def _errand_for(messages: Sequence[Message]) -> Errand:
    """Unless it is passed the timeout, gloo uses the one that the group was created with."""
    works, timeout = [each.work for each in messages], process_groups.timeout_of(messages[0].group)
    return Errand(lambda: [work.wait(timeout) for work in works])


def blocks_host(group: ProcessGroup) -> bool:
    """Whether waiting for a CPU tensor on this group is gloo's blocking wait."""
    return notes_on(group).blocks_host


def call_blocking(call: Callable[[], object], operation: str, label: str, group: ProcessGroup) -> None:
    """Make a call of torch's that blocks the host on any backend."""
    if blocks_host(group):
        _block(Errand(call), operation, label, group)
    else:
        with _noted(operation, label, group):
            call()


def note_foreign_wait(operation: str, label: str, group: ProcessGroup) -> Callable[[], None]:
    """Note a wait in another party's code, until the result is called or dropped."""
    notice = ExitStack()
    notice.enter_context(_noted(operation, label, group))  # a generator that is dropped runs its `finally`
    return notice.close


def raise_explained(error: BaseException, operation: str, label: str, group: ProcessGroup) -> NoReturn:
    with _noted(operation, label, group) as stall:
        _raise_explained(error, stall, group)


def _block(
    waiter: CollectiveWait | Errand, operation: str, label: str, group: ProcessGroup, key: object = None
) -> None:
    _unfinished[key := key or waiter] = group
    if waiter.wait_a_moment() and waiter.failure is None:
        _unfinished.pop(key, None)
        return
    with _noted(operation, label, group) as stall:
        while not waiter.wait_a_moment():
            pass
        _unfinished.pop(key, None)
        if waiter.failure is not None:
            _raise_explained(waiter.failure, stall, group)


@contextmanager
def _noted(operation: str, label: str, group: ProcessGroup) -> Iterator[Stall]:
    """Note that this thread is waiting, for the report on a stall."""
    if (progress := progress_on(group)) is None:
        yield Stall(f"waiting for {label} ({operation})", time.monotonic())
        return
    stall = Stall(waiting(progress.position, torch_private.in_backward(), operation, label), time.monotonic())
    try:
        progress.blocked[stall] = stall
        yield stall
    finally:
        progress.blocked.pop(stall, None)


def _raise_explained(error: BaseException, stall: Stall, group: ProcessGroup) -> NoReturn:
    if type(error) is not RuntimeError and not isinstance(error, dist.DistError):  # such as an object's, in pickle
        raise error
    notes_on(group).has_failed = True
    progress = progress_on(group)
    places = progress and progress.locate_ranks(stall)
    others = f" The ranks were last seen here:\n{places}\n" if places else " "
    raise type(error)(
        f"an exchange with the other ranks failed while this rank was {stall.place}. They are out of step, or one is "
        f"gone.{others}{CAUSES}. If a rank is only slow, raise the process group's timeout. The backend said: {error}"
    ) from error


@atexit.register
def _end_unfinished_waits() -> None:
    """Else the exit would last until the group's timeout. A receive that times out closes the group's connections."""
    for group in set(_unfinished.values()):
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
    wait_for_errands(seconds=5)


with suppress(AttributeError):  # Windows has no fork
    os.register_at_fork(after_in_child=_unfinished.clear)  # the connections are the parent's
