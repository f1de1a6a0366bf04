"""Shards exchanged through shared memory between the ranks on one host, and over gloo with the rest.

A rank writes an operation's data into a free *tray* of its own segment, and sends each neighbour a note over gloo. To
finish the operation it waits for their notes and reads their trays. Gloo thus orders the memory accesses, times out,
and raises when a peer dies.

The weights themselves stay in private memory. That costs one copy within the cache, but a forked child keeps its
snapshot of them, and the shared memory is a few buckets whatever the size of the model.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base import Piece, Wait, pack
from .direct import DirectTransport, new_tag

TRAY_BYTES = 64 * 2**20  # larger messages go over gloo
MAX_IN_FLIGHT = 8
GATHERS_IN_FLIGHT = 2  # the copying is this thread's work, so more would overlap nothing

# A note also says how many operations its sender has finished. With at most N in flight on each rank, the newest note
# that we have read is at most N operations old and lags by at most N more, so 2N trays suffice.
_TRAYS = 2 * MAX_IN_FLIGHT
SEGMENT_BYTES = _TRAYS * TRAY_BYTES


class SharedTransport(DirectTransport):
    name = "shared"

    def __init__(self, group: ProcessGroup, device: torch.device, segments: Mapping[int, Tensor]) -> None:
        super().__init__(group, device)
        self._rank = group.rank()
        self._trays = {rank: segment.view(_TRAYS, TRAY_BYTES).unbind() for rank, segment in segments.items()}
        self._near = [peer for peer in self._peers if peer in segments]
        self._far = [peer for peer in self._peers if peer not in segments]
        self._note_tag = new_tag(group)
        self._unfinished: deque[Wait] = deque()
        self._finished = 0
        self._finished_by_all = 0
        self._last_use = [-1] * _TRAYS  # the number of the operation that each tray holds
        self._touched = [0] * _TRAYS  # bytes

    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        numel = shard.numel()
        nbytes = len(self._near) * numel * wire.itemsize
        if not 0 < nbytes <= TRAY_BYTES:
            return super().reduce(pieces, wire, shard)

        def part(tray: Tensor, writer: int, reader: int) -> Tensor:
            readers = sorted(rank for rank in self._trays if rank != writer)
            return tray.view(wire).view(-1, numel)[readers.index(reader)]

        def write(tray: Tensor) -> None:
            for peer in self._near:
                pack(pieces, peer * numel, part(tray, self._rank, peer))

        def read(peer: int, tray: Tensor) -> None:
            shard.add_(part(tray, peer, self._rank))

        receive = self._post(nbytes, write, read, MAX_IN_FLIGHT)
        return self._queue(self._reduce_with(self._far, pieces, wire, shard), receive)

    def gather(self, bucket: Tensor) -> Wait:
        shards = bucket.view(torch.uint8).view(self._group.size(), -1)
        if not self._near or not 0 < shards.shape[1] <= TRAY_BYTES:
            return super().gather(bucket)
        receive = self._post(
            shards.shape[1],
            lambda tray: tray.copy_(shards[self._rank]),
            lambda peer, tray: shards[peer].copy_(tray),
            GATHERS_IN_FLIGHT,
        )
        return self._queue(self._gather_with(self._far, bucket), receive)

    def buffer_bytes(self) -> int:
        return super().buffer_bytes() + sum(self._touched)

    def _post(
        self, nbytes: int, write: Callable[[Tensor], object], read: Callable[[int, Tensor], object], in_flight: int
    ) -> Wait:
        """Fill a tray and tell the neighbours. The result reads theirs."""
        number = self._finished + len(self._unfinished)
        self._finish(number + 1 - in_flight)
        tray = next(index for index, use in enumerate(self._last_use) if use < self._finished_by_all)
        notes = torch.empty(len(self._near), 2, dtype=torch.int64, device="cpu")
        works = [self._receive(note, peer, self._note_tag) for note, peer in zip(notes, self._near, strict=True)]
        write(self._trays[self._rank][tray][:nbytes])
        self._last_use[tray] = number
        self._touched[tray] = max(self._touched[tray], nbytes)
        ours = torch.tensor([tray, self._finished], device="cpu")
        works += [self._send(ours, peer, self._note_tag) for peer in self._near]

        def receive() -> None:
            for work in works:
                work.wait()
            trays, finished = notes.T.tolist()
            for peer, theirs in zip(self._near, trays, strict=True):
                read(peer, self._trays[peer][theirs][:nbytes])
            self._finished_by_all = min(finished)

        return receive

    def _queue(self, far: Wait, near: Wait) -> Wait:
        def both() -> None:
            far()
            near()

        self._unfinished.append(both)
        count = self._finished + len(self._unfinished)
        return lambda: self._finish(count)

    def _finish(self, count: int) -> None:
        """Finish the first `count` operations. They finish in order, so that one number tells which trays are free."""
        while self._finished < count:
            operation, self._unfinished[0] = self._unfinished[0], _failed  # gloo may hang on a second wait
            operation()
            self._unfinished.popleft()
            self._finished += 1


def _failed() -> None:
    raise RuntimeError("an earlier exchange with the other ranks failed or was interrupted; restart the job")
