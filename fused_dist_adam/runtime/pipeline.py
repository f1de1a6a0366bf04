"""The one queue through which a round launches its messages, and which bounds how many are in flight."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from ..plan.schedule import Backlog


class Transfer(Protocol):
    """One message of gradients on its way to being reduced."""

    def start(self) -> None:
        """Launch it. Memory is allocated before anything is sent, so after running out it can be called again."""

    def finish(self) -> None:
        """Wait for it, and put the result in its place."""


class Pipeline:
    """See Note [Backlog] in plan/schedule.py."""

    def __init__(self, depth: int) -> None:
        self.queued: deque[Transfer] = deque()
        self.in_flight: deque[Transfer] = deque()
        self._depth = depth
        self._backlog = Backlog(depth)

    def add(self, transfers: Sequence[Transfer], may_queue: bool, may_wait: bool) -> None:
        """Take the messages of one bucket. With `may_queue`, some may be left for later calls to launch."""
        self.queued += transfers
        if may_queue and len(transfers) > self._backlog.limit:
            self._backlog.limit = len(transfers)
        for _ in range(self._backlog.add(len(transfers), may_wait)):
            self._start_next(may_wait)

    def finish_oldest(self) -> None:
        self.in_flight.popleft().finish()

    def drain(self) -> None:
        while self.queued:
            self._start_next(may_wait=True)
        self._backlog.reset()
        while self.in_flight:
            self.finish_oldest()

    def _start_next(self, may_wait: bool) -> None:
        while may_wait and len(self.in_flight) >= self._depth:
            self.finish_oldest()
        self.queued[0].start()
        self.in_flight.append(self.queued.popleft())
