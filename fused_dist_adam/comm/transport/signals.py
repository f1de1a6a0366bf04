"""How the ranks on one host tell each other of their progress: by counters in their shared segments.

A message over gloo costs as much as copying several megabytes, so one is sent only to a rank that has to wait. That
rank then blocks in gloo, which times out, and raises when a peer dies.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...kernels.native import cpu_extension
from .. import collectives
from .direct import new_tag

_PATIENCE = 0.002  # seconds of polling before a rank blocks


class Counter:
    """An int64 in shared memory. Whoever sees a change to it also sees what its author did before that."""

    def __init__(self, word: Tensor) -> None:
        self._word = word  # keeps the mapping alive
        self._address = word.data_ptr()
        self._add: Callable[[int, int], int] = cpu_extension().fetch_add

    def add(self, amount: int) -> int:
        """Returns the value before."""
        return self._add(self._address, amount)

    @property
    def value(self) -> int:
        return self.add(0)


class Signals:
    """A semaphore from each rank to each neighbour. `words[rank]` has one zeroed int64 for every rank of the group."""

    def __init__(self, group: ProcessGroup, words: Mapping[int, Tensor]) -> None:
        rank = group.rank()
        self._group = group
        self._tag = new_tag(group)
        self._to = {peer: Counter(words[peer][rank]) for peer in words if peer != rank}
        self._from = {peer: Counter(words[rank][peer]) for peer in words if peer != rank}

    def give(self, peer: int, label: str) -> collectives.Pending | None:
        """This does not block. It returns the message that wakes the peer, if one was needed."""
        return collectives.send(_byte(), peer, self._tag, self._group, label) if self._to[peer].add(1) < 0 else None

    def take(self, peer: int, label: str) -> None:
        counter, deadline = self._from[peer], time.monotonic() + _PATIENCE
        while not counter.value and time.monotonic() < deadline:
            os.sched_yield()
        if not counter.add(-1):
            collectives.receive(_byte(), peer, self._tag, self._group, label).wait()
            counter.add(0)  # orders our reads after the peer's writes, whatever gloo does


def _byte() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")
