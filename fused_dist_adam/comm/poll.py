"""How ranks agree when a collective is not safe: through a key-value store, on which no call blocks.

Checkpoint calls, the vote on resized parameters, the roll call of stalled ranks and NeMo's groups all use a `Poll`.

Note [Keys of an earlier attempt]
---------------------------------
torchrun keeps its store when it restarts a job, and the new groups get the old names. A counter that the dead ranks
left half-way would then never come out even. So each key holds either a random name that the ranks have shared by a
collective, or the number of this attempt, on which `Arrivals` agrees without one:

Each rank takes a ticket from a counter that only ever rises. The group's first rank publishes its own ticket, which
numbers the attempt, together with the highest ticket that it has seen. Another rank trusts that notice once it covers
its own ticket. A dead rank cannot have seen that ticket.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from .._platform import process_groups, torch_private
from .notes import notes_on

_LONGEST_PAUSE = 0.2  # seconds
_TICKETS, _NOTICE = "fused_dist_adam/tickets", "fused_dist_adam/attempt"


class Poll:
    """A question that each of `size` ranks answers once. It takes a few calls to the store, whatever their number."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        """All ranks pass the same `key`, which no other poll has."""
        self._store = store
        self._size = size
        self._key = f"fused_dist_adam/{key}"

    def answer(self, value: Any) -> None:
        """`value` travels as JSON. Many ranks give the same answer, so only the first with each one writes it out."""
        line = json.dumps(value)
        if self._store.add(self._key_of(line), 1) == 1:
            self._store.append(f"{self._key}/answers", line + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{self._key}/answered", 1)

    def answers(self) -> list[Any]:
        """The different answers so far, in an order that all ranks share."""
        return [json.loads(line) for line in self._lines()]

    def leave(self) -> None:
        """This rank needs the poll no longer. The last to leave deletes it."""
        if self._store.add(f"{self._key}/left", 1) == self._size:
            self.delete()

    def delete(self) -> None:
        counters = [f"{self._key}/{kind}" for kind in ("answers", "answered", "left")]
        for key in [*map(self._key_of, self._lines()), *counters]:
            self._store.delete_key(key)

    def hold(self, value: Any, timeout: timedelta) -> list[Any] | None:
        """Answer, wait and leave. Returns the different answers, or `None` if a rank gave none in time."""
        self.answer(value)
        is_complete = _wait_until(lambda: self._store.add(f"{self._key}/answered", 0) >= self._size, timeout)
        answers = self.answers() if is_complete else None
        self.leave()
        return answers

    def _lines(self) -> list[str]:
        key = f"{self._key}/answers"
        return sorted(self._store.get(key).decode().splitlines()) if self._store.check([key]) else []

    def _key_of(self, line: str) -> str:
        return f"{self._key}/{hashlib.blake2b(line.encode(), digest_size=16).hexdigest()}"


class Arrivals:
    """A barrier that a rank can give up on, which leaves the group as it was. Each `purpose` has its own count."""

    def __init__(self, group: ProcessGroup, purpose: str) -> None:
        self.store = torch_private.store_of(group)
        self._group, self._notes = group, notes_on(group)
        self._purpose = purpose
        self._key = ""  # of the counter, once this rank has added itself
        self._count = 0
        self._complete = group.size()  # the count at which all have come; it runs on from one meeting to the next

    @property
    def absent(self) -> str:
        """After a timeout, for an error."""
        size = self._group.size()
        return f"{self._complete - self._count} of {size} ranks" if self._key else f"the first of {size} ranks"

    def wait(self, timeout: timedelta, between: Callable[[float], None] = lambda seconds: None) -> str | None:
        """Return a name that only this meeting has, or `None` at the timeout. `between` gets the seconds so far."""
        try:
            _wait_until(self._have_all_come, timeout, between)
        finally:
            if self._key and self._count < self._complete:
                self._count = self.store.add(self._key, -1) + 1
                if self._count >= self._complete:  # the last one has just arrived, and has counted this rank
                    self.store.add(self._key, 1)
        return f"{self._notes.attempt}/{self._purpose}/{self._complete}" if self._count >= self._complete else None

    def _have_all_come(self) -> bool:
        self._agree_on_attempt()
        if self._key:
            self._count = self.store.add(self._key, 0)
        elif self._notes.attempt:
            key, size = f"fused_dist_adam/{self._notes.attempt}/{self._purpose}", self._group.size()
            count = self.store.add(key, 1)
            self._key, self._count, self._complete = key, count, -(-count // size) * size
        return self._count >= self._complete

    def _agree_on_attempt(self) -> None:
        """See Note [Keys of an earlier attempt]."""
        notes, store = self._notes, self.store
        notes.ticket = notes.ticket or store.add(_TICKETS, 1)
        if self._group.rank() == 0:
            notes.attempt = notes.ticket
            store.set(_NOTICE, f"{notes.attempt} {store.add(_TICKETS, 0)}")
        elif not notes.attempt and store.check([_NOTICE]):
            attempt, highest = map(int, store.get(_NOTICE).split())
            notes.attempt = attempt if highest >= notes.ticket else 0


def ask_whole_job(value: Any) -> list[Any]:
    """The different values that the job's ranks pass, as JSON returns them. It runs no collective."""
    world = dist.group.WORLD
    assert world is not None
    arrivals, size, timeout = Arrivals(world, "asked"), world.size(), process_groups.timeout_of(world)
    name = arrivals.wait(timeout)
    if name is None or (answers := Poll(arrivals.store, name, size).hold(value, timeout)) is None:
        raise RuntimeError(f"not all {size} ranks came within {timeout}; make this call on every rank of the job")
    return answers


def _wait_until(
    is_done: Callable[[], bool], timeout: timedelta, between: Callable[[float], None] = lambda seconds: None
) -> bool:
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) >= timeout.total_seconds():
            return False
        between(waited)
        time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE))
    return True
