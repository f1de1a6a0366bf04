"""An operation in flight, and the wait for it: which lets signal handlers run, is watched, and explains its failure.

Note [Waiting for gloo]
-----------------------
`Work.wait()` blocks in C++, where the handlers of Ctrl-C and SIGTERM cannot run. For an ordinary collective it takes a
timeout that leaves the collective running, so it is called in a loop. For a send or a receive, a timeout closes all
connections of the group, and a second wait never returns. The reduce-scatter ignores the timeout, and the collectives
of objects have no `Work`.

These become an `Errand`: another thread makes the blocking call, once, and the caller waits for that thread.
"""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import NoReturn, Protocol

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work

from .._platform import process_groups, torch_private
from .._platform.signals import HeldSignals
from .notes import CAUSES, START_OF_STEP, Call, Stall, notes_on, progress_on, waiting
from .waits import Deadline, Wait, done

MOMENT = timedelta(seconds=0.1)  # for which a signal handler may be delayed
UNUSED_TAG = 0x0AD9FFFF

_idle: list[SimpleQueue[Errand]] = []  # the inboxes of the threads that have nothing to do
_running: set[Errand] = set()
_unfinished: dict[object, ProcessGroup] = {}  # the waits that are blocked, or that an exception has left


def is_from_backend(error: BaseException) -> bool:
    """Whether the catching frame's own call into torch raised this. A signal handler's error has one more frame."""
    return error.__traceback__ is None or error.__traceback__.tb_next is None


class Errand:
    """A blocking call that another thread makes, exactly once however often the wait for it is interrupted."""

    __slots__ = ("_call", "_claim", "_ended", "_has_ended", "failure")

    def __init__(self, call: Callable[[], object]) -> None:
        self._call: Callable[[], object] | None = call
        self._claim = threading.Lock()
        self._ended = threading.Lock()  # bare locks, since an exception inside an Event's wait can leave it locked
        self._ended.acquire()
        self._has_ended = False
        self.failure: BaseException | None = None

    def wait_a_moment(self) -> bool:
        """Returns whether the call has ended. If it ended badly, `failure` says how."""
        if not self._claim.locked():
            _free_inbox().put(self)
        if not self._has_ended:
            self._ended.acquire(timeout=MOMENT.total_seconds())
        return self._has_ended

    def run(self, inbox: SimpleQueue[Errand]) -> None:
        """`inbox` is that of the thread that calls this, which is idle again afterwards."""
        if not self._claim.acquire(blocking=False):
            _idle.append(inbox)
            return
        _running.add(self)
        try:
            assert self._call is not None
            self._call()
        except BaseException as error:
            self.failure = error
        self._call = None  # it holds tensors, and perhaps a group
        _running.discard(self)
        _idle.append(inbox)  # before the caller wakes, or its next errand would start another thread
        self._has_ended = True
        self._ended.release()


def _free_inbox() -> SimpleQueue[Errand]:
    """A thread may still be held by a wait that was interrupted, so there can be several."""
    try:
        return _idle.pop()
    except IndexError:
        inbox: SimpleQueue[Errand] = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="fused_dist_adam wait", daemon=True).start()
        return inbox


def _serve(inbox: SimpleQueue[Errand]) -> None:
    while True:
        inbox.get().run(inbox)


class Pending(Protocol):
    """An operation in flight. Its tensors must be left alone until `wait` has returned.

    It keeps those tensors alive, so drop it after the wait.
    """

    def wait(self, deadline: Deadline | None = None, /) -> None:
        """It may be called again, also after an exception has left it."""


class Enqueued:
    """A collective on a GPU. Its wait orders the current stream after it, and does not block the host."""

    __slots__ = ("work",)

    def __init__(self, work: Work) -> None:
        self.work = work

    def wait(self, deadline: Deadline | None = None, /) -> None:
        if deadline is not None:
            deadline.poll(self.work.is_completed)
        self.work.wait()


class Blocking:
    """A collective of gloo on a CPU. Except for the reduce-scatter, it needs no `Errand`."""

    def __init__(self, work: Work, operation: str, label: str, group: ProcessGroup) -> None:
        self.work, self.operation, self.label, self.group = work, operation, label, group
        self.failure: BaseException | None = None
        self._errand = Errand(work.wait) if operation == "reduce-scatter" else None
        self._has_ended = False

    def wait(self, deadline: Deadline | None = None, /) -> None:
        _block(self._errand or self, self.operation, self.label, self.group, deadline)

    def wait_a_moment(self) -> bool:
        """As `Errand.wait_a_moment`."""
        try:
            self.work.wait(MOMENT)
        except RuntimeError as error:
            if not is_from_backend(error):
                raise
            if not self._has_ended:  # the error may only mean that the moment is over; the next call will tell
                self._has_ended = self.work.is_completed()
                return False
            self.failure = error
        return True


class Message(Blocking):
    """A send or a receive of gloo."""

    def wait(self, deadline: Deadline | None = None, /) -> None:
        self._errand = self._errand or _errand_for([self])
        _block(self._errand, self.operation, self.label, self.group, deadline)


def wait_for_all(messages: Sequence[Message]) -> Wait:
    """One wait in place of theirs, for sends and receives on one group. It wakes the other thread only once."""
    if not messages:
        return done
    errand, label, group = _errand_for(messages), messages[0].label, messages[0].group
    return functools.partial(_block, errand, "send and receive", label, group)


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
        with noted(operation, label, group):
            call()


def note_foreign_wait(operation: str, label: str, group: ProcessGroup) -> Callable[[], None]:
    """Note a wait in another party's code, until the result is called or dropped."""
    notice = ExitStack()
    notice.enter_context(noted(operation, label, group))  # a generator that is dropped runs its `finally`
    return notice.close


def raise_explained(error: BaseException, operation: str, label: str, group: ProcessGroup) -> NoReturn:
    with noted(operation, label, group) as stall:
        _raise_explained(error, stall, group)


def _block(
    waiter: Blocking | Errand, operation: str, label: str, group: ProcessGroup, deadline: Deadline | None = None
) -> None:
    _unfinished[waiter] = group
    if waiter.wait_a_moment() and waiter.failure is None:
        _unfinished.pop(waiter, None)
        return
    with noted(operation, label, group) as stall:
        while not waiter.wait_a_moment():
            HeldSignals.release_if_overdue()
            if deadline is not None:
                deadline.check()
            check_can_end(stall, group)
        _unfinished.pop(waiter, None)
        if waiter.failure is not None:
            _raise_explained(waiter.failure, stall, group)


@contextmanager
def noted(operation: str, label: str, group: ProcessGroup, call: Call | None = None) -> Iterator[Stall]:
    """Note that this thread is waiting, for the report on a stall."""
    if (progress := progress_on(group)) is None:
        yield Stall(f"waiting for {label} ({operation})", time.monotonic())
        return
    in_backward = torch_private.in_backward()
    call = call or ("step" if label == START_OF_STEP else "backward" if in_backward else None)
    stall = Stall(waiting(progress.position, in_backward, operation, label), time.monotonic(), call)
    try:
        progress.blocked[stall] = stall
        yield stall
    finally:
        progress.blocked.pop(stall, None)


def check_can_end(stall: Stall, group: ProcessGroup) -> None:
    """See Note [A skipped call] in guards/whereabouts.py."""
    if (progress := progress_on(group)) and (deadlock := progress.deadlock) and deadlock[0] is stall:
        notes_on(group).has_failed = True
        raise RuntimeError(deadlock[1])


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
                    group.recv([torch.zeros(1, device="cpu")], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))
    deadline = time.monotonic() + 5
    while _running and time.monotonic() < deadline:  # a thread that returns from torch during shutdown aborts Python
        time.sleep(0.01)


def _forget_waits() -> None:
    """A forked child has none of the threads, and the connections are its parent's."""
    _idle.clear()
    _running.clear()
    _unfinished.clear()


os.register_at_fork(after_in_child=_forget_waits)
