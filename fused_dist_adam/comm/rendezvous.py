"""A series of exchanges between the hosts, each of which a rank may stop waiting for, or never come to.

An exchange takes two passes along the axes of Note [Between the hosts]. The first waits for all ranks. The second tells
them whether one has left meanwhile, so either all of them count the exchange as held, or none does. A rank that leaves
launches the rest of both passes at once, marked as absent, and waits for none of it. So the series has gloo groups of
its own, on which collectives may stay unanswered for as long as the script likes.
"""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch.distributed as dist

from .._platform import process_groups
from . import collectives
from .hosts import as_tensor, connect
from .pending import Blocking, noted
from .topology import Topology

_PRESENT, _ABSENT, _FINISHED = range(3)
_MOST_UNANSWERED = 64  # collectives; bounds a rank that goes on alone for ever

# To drop a group waits for its collectives, and gloo does not always fail them when a connection closes. So this list
# keeps such groups, and the extra reference keeps Python from dropping them at exit.
_unanswered: list[Blocking] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unanswered))


class Patience:
    """How long to wait. `limits` are seconds from now, and each is asked for only when the one before has passed."""

    def __init__(self, limits: Iterator[float]) -> None:
        self._start, self._limits, self._limit = time.monotonic(), limits, 0.0
        self.has_run_out = False

    def lasts(self) -> bool:
        while not self.has_run_out and time.monotonic() - self._start >= self._limit:
            self._limit = next(self._limits, math.inf)
            self.has_run_out = self._limit == math.inf
        return not self.has_run_out


class Rendezvous:
    def __init__(self, topology: Topology, width: int, label: str) -> None:
        """It is collective. Each exchange is of `width` numbers. If gloo cannot connect the ranks, none is held."""
        self.count = 0  # of the exchanges that this rank has begun
        self._groups = [] if process_groups.is_fake(topology.groups[0]) else [*connect(topology)[0]]
        self._nothing, self._label = [np.iinfo(np.int32).min] * width, label
        self._left: list[Blocking] = []  # collectives that this rank has not waited for
        self._is_a_rank_finished = False
        self._is_broken = not self._groups
        weakref.finalize(self, _leave_behind, self._left)

    def attend(
        self, numbers: Sequence[int], patience: Patience, parting: Callable[[], Sequence[int]] | None = None
    ) -> tuple[bool, Sequence[int]]:
        """Returns whether all ranks came in time, and the largest of each number among those that it has heard.

        If this rank gives up, the ranks that come later hear what `parting` returns, in place of its last numbers.
        """
        is_backed_up = len(self._left) > _MOST_UNANSWERED
        if self._is_a_rank_finished or self._is_broken or (is_backed_up and not self._collect(patience)):
            return False, numbers
        presence, *largest = self._exchange([_PRESENT, *numbers], patience, parting)
        self._is_a_rank_finished = presence == _FINISHED
        return presence == _PRESENT, largest

    def finish(self) -> None:
        """This rank has attended its last exchange for now, so the others need not wait for it in their next."""
        if not (self._is_a_rank_finished or self._is_broken):
            self._exchange([_FINISHED, *self._nothing], None)
        self._is_a_rank_finished = False

    def catch_up(self, count: int) -> None:
        """All ranks call this, with the largest of their counts. Afterwards nothing is unanswered."""
        while self.count < count and self._groups:
            self._exchange([_ABSENT, *self._nothing], None)
        self._collect(None)
        self._is_a_rank_finished = False

    def _exchange(
        self, values: list[int], patience: Patience | None, parting: Callable[[], Sequence[int]] | None = None
    ) -> list[int]:
        self.count += 1
        for step, group in enumerate(2 * self._groups):
            sent = np.array(values, np.int32)
            pending = collectives.all_reduce(as_tensor(sent), dist.ReduceOp.MAX, group, self._label)
            assert isinstance(pending, Blocking)
            self._left.append(pending)
            if values[0] != _PRESENT:
                continue
            if self._collect(patience if step < len(self._groups) else None):
                values = sent.tolist()
            else:
                last = parting() if parting else ()
                values = [_ABSENT, *values[1 : len(values) - len(last)], *last]
        return values

    def _collect(self, patience: Patience | None) -> bool:
        """Wait for what this rank has launched. A failure is no error: a peer may have ended its script."""
        while self._left:
            pending = self._left[0]
            with noted(pending.operation, self._label, pending.group):
                while not pending.work.is_completed():
                    if patience is not None and not patience.lasts():
                        return False
                    pending.wait_a_moment()
            self._is_broken |= not _has_succeeded(self._left.pop(0))
        return not self._is_broken


def _has_succeeded(pending: Blocking) -> bool:
    while not pending.wait_a_moment():
        pass
    return pending.failure is None


def _leave_behind(left: list[Blocking]) -> None:
    _unanswered[:] = [pending for pending in (*_unanswered, *left) if not pending.work.is_completed()]
