"""The function that completes an operation in flight, and how to make one of several."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch.distributed import ProcessGroup

from .._platform import process_groups

SHORT_WHILE = 5.0  # seconds
_PAUSE = 0.0002  # seconds


class Overdue(Exception):
    """A wait has passed its `Deadline`. The operation goes on, and the wait has to be called again."""


class Deadline(NamedTuple):
    """See Note [Waits that can be given up] in runtime/pipeline.py."""

    at: float  # by `time.monotonic`
    stops_host: bool  # a wait that would only order two streams makes the host wait first, so that it can be given up

    def check(self) -> None:
        if time.monotonic() >= self.at:
            raise Overdue

    def poll(self, has_ended: Callable[[], bool]) -> None:
        start = time.monotonic()
        while self.stops_host and not has_ended():
            self.check()
            time.sleep(_PAUSE + (time.monotonic() - start) / 4)


class Wait(Protocol):
    def __call__(self, deadline: Deadline | None = None, /) -> None:
        """It is called until it has returned once."""


def short_while(groups: Iterable[ProcessGroup]) -> float:
    """The seconds after which a rank gives up a wait that it can do without. No stall is reported meanwhile."""
    return min([SHORT_WHILE, *(process_groups.timeout_of(group).total_seconds() / 16 for group in groups)])


def done(deadline: Deadline | None = None, /) -> None:
    """The `Wait` of an operation that needs none."""


def followed_by(wait: Wait, *actions: Callable[[], object]) -> Wait:
    """The actions must not wait for another rank."""

    def finish(deadline: Deadline | None = None, /) -> None:
        wait(deadline)
        for action in actions:
            action()

    return finish


def one_by_one(waits: Iterable[Wait]) -> Wait:
    """`waits` may be a generator, which does its own work between them."""
    rest = iter(waits)
    current: Wait | None = done

    def finish(deadline: Deadline | None = None, /) -> None:
        nonlocal current
        while current is not None:
            current(deadline)
            current = next(rest, None)

    return finish
