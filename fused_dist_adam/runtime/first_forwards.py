"""Decides whether the forward passes before the first backward broadcast the model's buffers.

Until it trains, a script may run its new model on some ranks alone, as for a summary. It may also fill a buffer on the
first rank alone, which DDP would broadcast. A rank cannot tell which of the two its peers are doing. So the ranks make
an appointment for each such forward, and broadcast only if all come. The first backward then checks that they have all
read the same values, so a wrong guess cannot pass in silence.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta

import numpy as np
from torch import Tensor

from .._platform import process_groups
from ..comm.broadcast import as_bytes
from ..comm.pending import noted
from ..comm.poll import Appointment
from ..comm.waits import short_while
from ..domain import Domain

LABEL = "the first rank's buffers"

_LONG_WHILE = 6  # short whiles
_NOTHING = -(2**30)  # is below all that the ranks compare

Fingerprint = tuple[object, int]  # the shapes and types of some tensors, and a checksum of their values


class FirstForwards:
    def __init__(self, domain: Domain, name: str, at_start: Fingerprint) -> None:
        """`name` is the same on all ranks, and new to the domain."""
        self._topology, self._key = domain.topology, f"{domain.name}/buffers/{name}"
        self._count = 0  # of appointments
        self._missed = 0  # of those, since the last that all ranks kept
        self._latest = at_start  # of the buffers at the start of the latest forward
        self._read: list[int] = []  # their checksum at the start of each

    def before_forward(self, parts: Sequence[Tensor], broadcast: Callable[[], None]) -> None:
        """`parts` are the buffers that it may read."""
        now = fingerprint(parts)
        self._count += 1
        with noted("through the store", LABEL, self._topology.groups[0]):
            have_all_come = self._appointment(self._count).attend(self._topology.size, self._patience(now))
        if have_all_come:
            broadcast()
        self._latest, self._missed = (fingerprint(parts), 0) if have_all_come else (now, self._missed + 1)
        self._read.append(self._latest[1])

    def before_backward(self) -> None:
        """A rank that has run one more forward need not wait for this one."""
        if self._count:
            self._count += 1
            self._appointment(self._count).cancel()

    def finish(self, domain: Domain) -> bool:
        """Whether the ranks have read the same values, leaving out the tries that only some began with. Collective."""
        counts = np.array([self._count, -len(self._read) or _NOTHING], np.int32)
        domain.hosts.maximum(counts, LABEL)
        for number in range(1, counts[0] + 1) if self._topology.rank == 0 else ():
            self._appointment(number).delete()
        checksum = hash(tuple(self._read[counts[1] :])) % -_NOTHING
        extremes = np.array((checksum, -checksum) if self._read else (_NOTHING, _NOTHING), np.int32)
        domain.hosts.maximum(extremes, LABEL)
        return bool(extremes[0] <= -extremes[1])

    def _patience(self, now: Fingerprint) -> timedelta:
        """It is long where a broadcast may well matter, and short where a rank is likely to be alone."""
        groups = self._topology.groups
        has_changed = now[0] == self._latest[0] and now[1] != self._latest[1]  # and has not merely been converted
        longest = process_groups.timeout_of(groups[0]) / 4
        if has_changed and self._read:  # as by the forward before, which a script seldom runs alone
            return longest
        whiles = _LONG_WHILE if has_changed or (self._topology.rank and not self._missed) else 0.5**self._missed
        return min(timedelta(seconds=whiles * short_while(groups)), longest)

    def _appointment(self, number: int) -> Appointment:
        return Appointment(process_groups.job_store(self._topology.groups[0]), f"{self._key}/{number}")


def fingerprint(parts: Sequence[Tensor]) -> Fingerprint:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(as_bytes(part).cpu().numpy().data, checksum)
    return [(part.shape, part.dtype) for part in parts], checksum
