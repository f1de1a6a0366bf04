"""The one queue through which a round launches its messages, and which bounds how many are in flight.

Note [Waits that can be given up]
---------------------------------
DDP never waits inside backward. We do, only to bound memory. If the model has collectives of its own and the ranks run
their layers in different orders, a peer may sit in one that this rank reaches only after the wait. Nothing tells of
such a collective before it has run. So a wait inside backward has a deadline, after which the rest of that backward
launches in the same order without waiting. Once a collective of the model has been seen, no later backward waits.

A wait on a GPU is put into its stream, and cannot be taken back. So the host watches each message arrive before it
tells the stream to wait, in a backward that may hold something new: the first, and one before which the script has run
a new number of collectives, as when a layer that communicates is switched on. In the others it cannot afford to.

A deadline may also pass because a peer is slow. That costs as much memory as DDP's buckets, for this one backward. A
GPU without that much to spare, on which DDP could not run either, goes on waiting.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ..comm.waits import Deadline, Overdue, Wait
from ..errors import logger
from ..plan.schedule import Backlog


class Transfer(Protocol):
    """One message of gradients on its way to being reduced."""

    def start(self) -> None:
        """Launch it. Memory is allocated before anything is sent, so after running out it can be called again."""

    def finish(self, deadline: Deadline | None, /) -> None:
        """Wait for it, and put the result in its place."""


class Patience(NamedTuple):
    seconds: float
    stops_host: bool  # see `Deadline`
    has_room: Callable[[], bool]  # for all the gradients

    def outlasts(self, wait: Wait) -> bool:
        """Returns False if it has given the wait up."""
        try:
            wait(Deadline(time.monotonic() + self.seconds, self.stops_host))
        except Overdue:
            if self.has_room():
                logger.info("backward: gave up waiting for other ranks, and keeps this pass's gradients until it ends")
                return False
            wait(None)
        return True


class Pipeline:
    """See Note [Backlog] in plan/schedule.py."""

    def __init__(self, depth: int) -> None:
        self.queued: deque[Transfer] = deque()
        self.in_flight: deque[Transfer] = deque()
        self.has_given_up = False  # in this round
        self._depth = depth
        self._backlog = Backlog(depth)

    def add(self, transfers: Sequence[Transfer], may_queue: bool, may_wait: bool, patience: Patience | None) -> None:
        """Take the messages of one bucket. With `may_queue`, some may be left for later calls to launch."""
        self.queued += transfers
        if may_queue and len(transfers) > self._backlog.limit:
            self._backlog.limit = len(transfers)
        for _ in range(self._backlog.add(len(transfers), may_wait)):
            self._start_next(may_wait, patience)

    def drain(self) -> None:
        while self.queued:
            self._start_next(True, None)
        self._backlog.reset()
        while self.in_flight:
            self._finish_oldest()

    def _finish_oldest(self, deadline: Deadline | None = None) -> None:
        oldest = self.in_flight.popleft()
        try:
            oldest.finish(deadline)
        except Overdue:
            self.in_flight.appendleft(oldest)
            raise

    def _start_next(self, may_wait: bool, patience: Patience | None) -> None:
        while may_wait and len(self.in_flight) >= self._depth and not (patience and self.has_given_up):
            if patience is None:
                self._finish_oldest()
            else:
                self.has_given_up = not patience.outlasts(self._finish_oldest)
        self.queued[0].start()
        self.in_flight.append(self.queued.popleft())
