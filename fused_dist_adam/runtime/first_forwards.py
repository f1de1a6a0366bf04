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


class FirstForwards:
    def __init__(self, domain: Domain, number: int, parts: Callable[[], Sequence[Tensor]]) -> None:
        """`number` tells the domain's models apart. `parts` gives the buffers that training may read."""
        self._topology, self._key, self._parts = domain.topology, f"{domain.name}/buffers/{number}", parts
        self._count = 0  # of appointments
        self._latest = _fingerprint(parts())  # at the start of the latest forward, or before the first
        self._read: set[int] = set()  # the checksums at the start of each

    def before_forward(self, broadcast: Callable[[], None]) -> None:
        group, now = self._topology.groups[0], _fingerprint(self._parts())
        self._count += 1
        with noted("through the store", LABEL, group):
            have_all_come = self._appointment(self._count).attend(self._topology.size, self._patience(now))
        if have_all_come:
            broadcast()
        self._latest = _fingerprint(self._parts()) if have_all_come else now
        self._read.add(self._latest[1])

    def before_backward(self) -> None:
        """A rank that has run one more forward need not wait for this one."""
        self._count += 1
        self._appointment(self._count).cancel()

    def have_agreed(self, domain: Domain) -> bool:
        """Whether the ranks' forward passes have read the same values. It is collective, and the last call."""
        checksum = hash(frozenset(self._read)) % 2**30
        numbers = np.array([self._count, *((checksum, -checksum) if self._read else (-(2**30),) * 2)], np.int32)
        domain.hosts.maximum(numbers, LABEL)
        count, highest, lowest = numbers[0], numbers[1], -numbers[2]
        for number in range(1, count + 1) if self._topology.rank == 0 else ():
            self._appointment(number).delete()
        return bool(highest <= lowest)

    def _patience(self, now: tuple[object, int]) -> timedelta:
        """It is long where a broadcast may well matter, and short where a rank is likely to be alone."""
        has_changed = now[0] == self._latest[0] and now[1] != self._latest[1]  # and has not merely been converted
        if has_changed or (self._count == 1 and self._topology.rank):
            return process_groups.timeout_of(self._topology.groups[0]) / 4
        return timedelta(seconds=short_while(self._topology.groups) if self._count == 1 else 0)

    def _appointment(self, number: int) -> Appointment:
        return Appointment(process_groups.job_store(self._topology.groups[0]), f"{self._key}/{number}")


def _fingerprint(parts: Sequence[Tensor]) -> tuple[object, int]:
    """Their shapes and types, and a checksum of their values."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(as_bytes(part).cpu().numpy().data, checksum)
    return [(part.shape, part.dtype) for part in parts], checksum
