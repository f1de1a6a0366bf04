"""Notes which values of the buffers each forward has read, and compares the notes of the ranks at the end of a round.

It is the check behind Note [Broadcasting buffers] in buffers.py: where DDP would have broadcast and we could not, the
ranks must have read the same values anyway.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._platform.cuda import download, is_asynchronous, is_capturing
from .._platform.storage_views import has_memory
from ..comm.broadcast import as_bytes, join, plain_parts
from ..comm.hosts import Hosts

_COLUMNS = 251  # a prime, so that the same values in another order give other sums
_ROW_BYTES = 8 * _COLUMNS
_CHUNK_BYTES = 2048 * _ROW_BYTES  # a checksum may copy what it sums
_NOTHING = -(2**30)  # is below all that the ranks compare
UNHEARD = [_NOTHING] * 4  # in place of the `extremes` of a reading


class Checksum:
    """Of the bytes of some tensors. The host waits for a GPU only when it reads `value`, and only for these sums."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._layout = [(part.shape, part.dtype) for part in parts]
        self._sums: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None
        if parts and not is_capturing(device := parts[0].device):
            missing = -sum(part.nbytes for part in parts) % _ROW_BYTES
            if len(parts) == 1 and not missing and not (parts[0].storage_offset() | parts[0].data_ptr()) % 8:
                rows = as_bytes(parts[0])
            else:
                rows = join([*parts, torch.zeros(missing, dtype=torch.uint8, device=device)], device)
            sums = rows.view(torch.int64).view(-1, _COLUMNS).sum(0)
            self._sums, self._arrival = download(sums) if is_asynchronous(device) else (sums, None)

    @functools.cached_property
    def value(self) -> int | None:
        if self._arrival is not None:
            self._arrival.synchronize()
        return None if self._sums is None else zlib.crc32(self._sums.numpy().data) % -_NOTHING

    def is_edit_of(self, other: Checksum) -> bool:
        """To convert a tensor is no edit."""
        return self._layout == other._layout and self.value != other.value


def sum_of(weight: Tensor) -> int:
    """A checksum of all its bytes. It waits for a GPU."""
    is_freed = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided and not has_memory(weight)
    parts = [] if is_freed else plain_parts(weight)  # the script may have offloaded a frozen one
    runs = [run for part in parts for run in as_bytes(part).tensor_split([part.nbytes // _ROW_BYTES * _ROW_BYTES])]
    sums = [Checksum([chunk]) for run in runs if run.numel() for chunk in run.split(_CHUNK_BYTES)]
    return hash(tuple(each.value or 0 for each in sums)) % 2**30


def extremes(checksums: Sequence[Checksum]) -> list[int]:
    """Each value and its negative, so that one maximum over the ranks gives the highest and the lowest."""
    pairs = ((_NOTHING, _NOTHING) if each.value is None else (each.value, -each.value) for each in checksums)
    return [number for pair in pairs for number in pair]


def are_equal(*lists: Sequence[int]) -> bool:
    """Whether these `extremes` are all of the same values."""
    return bool((np.max(lists, 0).reshape(-1, 2).sum(1) <= 0).all())


class Reading(NamedTuple):
    """What one forward has read."""

    checksums: tuple[Checksum, Checksum]  # of the buffers that it may read: norm layers' statistics come second
    is_due: bool  # DDP would have broadcast; it also would if the forward before was this rank's alone
    was_broadcast: bool
    own: Checksum | None = None  # of the former, before this rank gave up on the others and took its copies


class Readings:
    """Those since the last round.

    A rank with more of them on one occasion may have begun with forwards of its own, and a broadcast may then have
    paired one of those with the others' forward. So they are matched from the last one back.
    """

    def __init__(self, readings: Sequence[tuple[int, Reading]]) -> None:
        """Each comes with the number of its occasion; see pairing.py."""
        later = Counter[int]()
        self._by_key: dict[int, Reading] = {}
        for occasion, reading in reversed(readings):
            self._by_key[hash((occasion, later[occasion])) % -_NOTHING] = reading
            later[occasion] += 1

    def tally(self, is_first_rank: bool) -> list[int]:
        """What the ranks need to know of each other for `agree`."""
        has_gap = any(each.is_due and not each.was_broadcast for each in self._by_key.values())
        keys = hash(tuple(self._by_key)) % -_NOTHING
        return [has_gap, keys, -keys, len(self._by_key) * is_first_rank]

    def agree(self, hosts: Hosts, largest: Sequence[int], is_first_rank: bool, label: str) -> bool:
        """Whether all ranks have read what they would have under DDP, given the `largest` of all ranks' tallies."""
        has_gap, highest, minus_lowest, count = largest
        keys, are_alike = np.array([*self._by_key], np.int32), highest == -minus_lowest
        if not count or (are_alike and not has_gap):
            return True
        if not are_alike:
            hosts.maximum(keys := keys if is_first_rank else np.zeros(count, np.int32), label)
        rows = [
            [1, 0, *UNHEARD] if reading is None else [0, reading.is_due, *extremes(reading.checksums)]
            for reading in map(self._by_key.get, keys.tolist())
        ]
        numbers = np.array([self._may_have_spoiled_a_sum(set(keys.tolist())), *itertools.chain(*rows)], np.int32)
        hosts.maximum(numbers, label)
        rows = numbers[1:].reshape(count, -1).tolist()
        return not numbers[0] and all(is_absent or not is_due or are_equal(sums) for is_absent, is_due, *sums in rows)

    def _may_have_spoiled_a_sum(self, first_ranks_keys: set[int]) -> bool:
        """A forward of this rank alone has replaced its values, and the script has changed the buffers after that."""
        taken = None
        for key, (checksums, _, _, own) in reversed(self._by_key.items()):
            if key in first_ranks_keys:
                if taken is not None and taken != checksums[0].value:
                    return True
                taken = None
            elif own is not None and own.value != checksums[0].value:
                taken = checksums[0].value
        return False
