"""Global and shared memory. Each access is a vector of addresses, one for each active thread."""

import collections
import ctypes

import numpy as np

from .errors import Misaligned, OutOfBounds, Race

_NOBODY, _SEVERAL = -1, -2


def _check_alignment(addresses, size):
    if (wrong := addresses % size != 0).any():
        raise Misaligned(f"{size}-byte access at {addresses[wrong][0]:#x}")


class GlobalMemory:
    """The `(address, bytes)` allocations of this process that a kernel may touch. It works on them in place."""

    def __init__(self, allocations):
        spans = sorted((start, start + size) for start, size in allocations if size)
        self._starts, ends = np.array(spans, np.int64).T
        self._ends = np.maximum.accumulate(ends)  # two storages may share memory
        self._base = int(self._starts[0]) // 16 * 16
        length = -(-(int(self._ends[-1]) - self._base) // 16) * 16
        # One view from the first allocation to the last. The holes between them are never indexed.
        self._bytes = np.frombuffer((ctypes.c_char * length).from_address(self._base), np.uint8)
        self.stored = collections.Counter()  # bytes written, by the bytes in one access
        self._log = []  # (byte offsets, lanes, whether it writes) for each access; a barrier has no offsets

    def _indices(self, addresses, dtype, count):
        size = dtype.itemsize * count
        allocation = np.searchsorted(self._starts, addresses, side="right") - 1
        if (wrong := (allocation < 0) | (addresses + size > self._ends[allocation])).any():
            raise OutOfBounds(f"{size}-byte access at {addresses[wrong][0]:#x}, which no tensor on the device holds")
        _check_alignment(addresses, size)
        return (addresses - self._base) // dtype.itemsize + np.arange(count)[:, None]

    def load(self, addresses, lanes, dtype, count):
        indices = self._indices(addresses, dtype, count)
        self._log.append((indices * dtype.itemsize, lanes, False))
        return self._bytes.view(dtype)[indices]

    def store(self, addresses, lanes, values):
        indices = self._indices(addresses, values.dtype, len(values))
        self._log.append((indices * values.itemsize, lanes, True))
        self.stored[values.itemsize * len(values)] += values.nbytes
        self._bytes.view(values.dtype)[indices] = values

    def barrier(self, lanes):
        self._log.append((None, lanes, False))

    def check_for_races(self, count, threads):
        """After a launch: what one warp wrote, another may touch only in the same block, and across a barrier."""
        barriers_passed, accesses = np.zeros(count, np.int64), []
        for offsets, lanes, writes in self._log:
            if offsets is None:
                barriers_passed[lanes] += 1
            else:
                columns = np.broadcast_arrays(offsets, barriers_passed[lanes], lanes, writes)
                accesses.append(np.stack(columns).reshape(4, -1))
        self._log = []
        accesses = np.concatenate([np.empty((4, 0), np.int64), *accesses], axis=1)
        offsets, _, _, writes = accesses
        offsets, phases, lanes, writes = accesses[:, np.isin(offsets, offsets[writes != 0], kind="sort")]
        if _contested(offsets, lanes // threads, writes):
            raise Race("a block writes global memory that another block uses")
        if _contested(offsets * (barriers_passed.max() + 1) + phases, lanes // 32, writes):
            raise Race("a warp writes global memory that another uses, with no barrier between them")


def _contested(places, users, writes):
    """Whether some place that is written has more than one user."""
    _, first, place = np.unique(places, return_index=True, return_inverse=True)
    return np.isin(place[users != users[first][place]], place[writes != 0]).any()


class SharedMemory:
    """Every block's shared memory, with a record of who touched each byte since the block's last barrier.

    Lanes run in lockstep here, which would hide a missing barrier; the record exposes it.
    """

    def __init__(self, blocks, threads, size):
        self._threads, self._size = threads, size
        shape = (blocks, -(-size // 16) * 16)
        self._bytes = np.full(shape, 0xFF, np.uint8)  # NaN in every float type, for a read before any write
        self._writer = np.full(shape, _NOBODY)
        self._reader = np.full(shape, _NOBODY)

    def barrier(self, lanes):
        blocks = np.unique(lanes // self._threads)
        self._writer[blocks] = self._reader[blocks] = _NOBODY

    def _locate(self, addresses, lanes, size):
        """Return each lane's byte indices, and its warp: Triton relies on lockstep within a warp."""
        if (wrong := (addresses < 0) | (addresses + size > self._size)).any():
            raise OutOfBounds(f"{size}-byte access at {addresses[wrong][0]} in {self._size} bytes of shared memory")
        _check_alignment(addresses, size)
        where = (lanes[:, None] // self._threads, addresses[:, None] + np.arange(size))
        return where, lanes[:, None] // 32

    @staticmethod
    def _check_no_other(record, warp, action):
        if ((record != _NOBODY) & (record != warp)).any():
            raise Race(f"a warp {action} shared memory, with no barrier between them")

    def load(self, addresses, lanes, dtype, count):
        where, warp = self._locate(addresses, lanes, dtype.itemsize * count)
        self._check_no_other(self._writer[where], warp, "reads what another wrote to")
        earlier = self._reader[where]
        self._reader[where] = warp
        alone = ((earlier == _NOBODY) | (earlier == warp)) & (self._reader[where] == warp)
        block, byte = np.broadcast_arrays(*where)
        self._reader[block[~alone], byte[~alone]] = _SEVERAL
        return self._bytes[where].view(dtype).T

    def store(self, addresses, lanes, values):
        where, warp = self._locate(addresses, lanes, values.itemsize * len(values))
        self._check_no_other(self._reader[where], warp, "overwrites what another read from")
        self._check_no_other(self._writer[where], warp, "overwrites what another wrote to")
        self._writer[where] = warp
        self._bytes[where] = np.ascontiguousarray(values.T).view(np.uint8)
