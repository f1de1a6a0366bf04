"""How ranks agree when a collective is not safe: through a key-value store, on which no call blocks.

Checkpoint calls, the vote on resized parameters, the roll call of stalled ranks and NeMo's groups all use a `Poll`.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import Store

from .._platform import process_groups, torch_private

_LONGEST_PAUSE = 0.2  # seconds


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
        is_complete = wait_for_count(self._store, f"{self._key}/answered", self._size, timeout) >= self._size
        answers = self.answers() if is_complete else None
        self.leave()
        return answers

    def _lines(self) -> list[str]:
        key = f"{self._key}/answers"
        return sorted(self._store.get(key).decode().splitlines()) if self._store.check([key]) else []

    def _key_of(self, line: str) -> str:
        return f"{self._key}/{hashlib.blake2b(line.encode(), digest_size=16).hexdigest()}"


def wait_for_count(
    store: Store, key: str, count: int, timeout: timedelta, between: Callable[[float], None] = lambda waited: None
) -> int:
    """Return the counter `key` once it has reached `count`, or at the timeout. `between` gets the seconds so far."""
    start = time.monotonic()
    while (found := store.add(key, 0)) < count and (waited := time.monotonic() - start) < timeout.total_seconds():
        between(waited)
        time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE))
    return found


def ask_whole_job(value: Any) -> list[Any]:
    """The different values that the job's ranks pass, as JSON returns them. It runs no collective."""
    world = dist.group.WORLD
    assert world is not None
    store, size, timeout = torch_private.store_of(world), world.size(), process_groups.timeout_of(world)
    number = (store.add("fused_dist_adam/asked", 1) - 1) // size  # nobody goes on before all have been counted
    if (answers := Poll(store, f"asked/{number}", size).hold(value, timeout)) is None:
        raise RuntimeError(f"not all {size} ranks came within {timeout}; make this call on every rank of the job")
    return answers
