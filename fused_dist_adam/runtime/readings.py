"""Notes which values of the buffers each forward has read, and compares the notes of the ranks at the end of a round.

It is the check behind Note [Broadcasting buffers] in buffers.py: where DDP would have broadcast and we could not, the
ranks must have read the same values anyway.
"""

from __future__ import annotations

import functools
import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._platform.cuda import download, is_asynchronous, is_capturing
from ..comm.broadcast import as_bytes
from ..comm.hosts import Hosts

_COLUMNS = 251  # a prime, so that the same values in another order give other sums
_NOTHING = -(2**30)  # is below all that the ranks compare
_MOST_READINGS = 1024  # bounds a script that runs forward for ever, and never backward


class Checksum:
    """Of the bytes of some tensors. The host waits for a GPU only when it reads `value`, and only for these sums."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._layout = [(part.shape, part.dtype) for part in parts]
        self._sums: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        if parts and not is_capturing(device := parts[0].device):
            pieces = [as_bytes(part).to(device) for part in parts]
            padding = pieces[0].new_zeros(-sum(map(len, pieces)) % (8 * _COLUMNS))
            sums = torch.cat([*pieces, padding]).view(torch.int64).view(-1, _COLUMNS).sum(0)
            self._sums, self._arrival = download(sums) if is_asynchronous(device) else (sums, None)

    @functools.cached_property
    def value(self) -> int | None:
        if self._arrival is not None:
            self._arrival.synchronize()
        return None if self._sums is None else zlib.crc32(self._sums.numpy().data) % -_NOTHING

    def is_edit_of(self, other: Checksum) -> bool:
        """To convert a tensor is no edit."""
        return self._layout == other._layout and self.value != other.value


class Reading(NamedTuple):
    """What one forward has read."""

    checksums: tuple[Checksum, Checksum]  # of the buffers that it may read: norm layers' statistics come second
    has_grad: bool
    is_training: bool
    is_due: bool  # DDP would have broadcast; it also would if the forward before was this rank's alone
    was_broadcast: bool


class Readings:
    """Those since the last round."""

    def __init__(self) -> None:
        self.all: deque[Reading] = deque(maxlen=_MOST_READINGS)

    def tally(self, trains_in_eval: bool) -> list[int]:
        """What the ranks need to know of each other for `agree`."""
        lengths = [*map(len, self._by_kind(trains_in_eval))]
        has_gap = any(each.is_due and not each.was_broadcast for each in self.all)
        return [has_gap, *lengths, *(-length for length in lengths)]

    def agree(self, hosts: Hosts, largest: Sequence[int], trains_in_eval: bool, label: str) -> bool:
        """Whether all ranks have read what they would have under DDP, given the `largest` of all ranks' tallies.

        A rank with more forwards of a kind than another began with some of its own, and a broadcast may have paired
        one of those with the others' forward. So the last ones are compared. It is collective.
        """
        has_gap, most, fewest = largest[0], largest[1:4], [-minus_length for minus_length in largest[4:]]
        lists = self._by_kind(trains_in_eval)
        common = [reading for each, count in zip(lists, fewest, strict=True) for reading in each[len(each) - count :]]
        if not common or (most == fewest and not has_gap):
            return True
        rows = np.full((len(common), 2, 3), _NOTHING, np.int32)
        for row, reading in zip(rows, common, strict=True):
            for cell, checksum in zip(row, reading.checksums, strict=True):
                if checksum.value is not None:
                    cell[:] = reading.is_due, checksum.value, -checksum.value
        hosts.maximum(rows.reshape(-1), label)
        return not any(is_due > 0 and high > -minus_low for is_due, high, minus_low in rows.reshape(-1, 3).tolist())

    def _by_kind(self, trains_in_eval: bool) -> list[list[Reading]]:
        """Forwards under `eval()`, forwards under `train()`, and apart from both, those that may be trained on."""
        lists: list[list[Reading]] = [[], [], []]
        for each in self.all:
            lists[2 if each.has_grad and (each.is_training or trains_in_eval) else each.is_training].append(each)
        return lists
