"""Waits for gloo that return to Python often, so that the handlers of Ctrl-C and SIGTERM can run.

Note [Waiting for gloo]
-----------------------
`Work.wait()` blocks in C++, where no signal handler runs. For an ordinary collective it takes a timeout that leaves the
collective running, so it is called in a loop. For a send or a receive, a timeout closes all connections of the group,
and a second wait never returns. The reduce-scatter ignores the timeout, and the collectives of objects have no `Work`.
These become an `Errand`: another thread makes the blocking call, once, and the caller waits for that thread.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue

from torch.distributed import Work

MOMENT = timedelta(seconds=0.1)  # for which a signal handler may be delayed

_idle: list[SimpleQueue[Errand]] = []  # the inboxes of the threads that have nothing to do
_running: set[Errand] = set()


def is_from_backend(error: BaseException) -> bool:
    """Whether the catching frame's own call into torch raised this. A signal handler's error has one more frame."""
    return error.__traceback__ is None or error.__traceback__.tb_next is None


class CollectiveWait:
    """As `Errand`, for a collective. It needs no other thread."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.failure: BaseException | None = None

    def wait_a_moment(self) -> bool:
        has_ended = self._work.is_completed()  # if not, an error may only mean that the moment is over
        try:
            self._work.wait(MOMENT)
        except RuntimeError as error:
            if not is_from_backend(error):
                raise
            self.failure = error if has_ended else None
            return has_ended
        return True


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

    def run(self, when_free: Callable[[], None]) -> None:
        if not self._claim.acquire(blocking=False):
            when_free()
            return
        _running.add(self)
        try:
            assert self._call is not None
            self._call()
        except BaseException as error:
            self.failure = error
        self._call = None  # it holds tensors, and perhaps a group
        _running.discard(self)
        when_free()  # before the caller wakes, or its next errand would start another thread
        self._has_ended = True
        self._ended.release()


def wait_for_errands(seconds: float) -> None:
    """A thread that returns from torch while the interpreter shuts down aborts the process."""
    deadline = time.monotonic() + seconds
    while _running and time.monotonic() < deadline:
        time.sleep(0.01)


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
        inbox.get().run(lambda: _idle.append(inbox))


def _forget_threads() -> None:
    _idle.clear()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
