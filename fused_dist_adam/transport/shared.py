"""Shards exchanged through shared memory between the ranks on one host, and over gloo with the rest.

A rank writes an operation's data into a free *tray* of its own segment, and sends each neighbour a note over gloo. To
finish the operation it waits for their notes and reads their trays. Gloo thus orders the memory accesses, times out,
and raises when a peer dies. Starting a reduction must never wait for a peer, so when no tray is free, or the data
does not fit in one, it travels at the end of the note instead.

The weights themselves stay in private memory. That costs one copy within the cache, but a forked child keeps its
snapshot of them, and the shared memory is a few buckets whatever the size of the model.
"""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .base import Piece, Wait, done, pack, within
from .direct import DirectTransport, new_tag

TRAYS = 8  # a note tells of progress that is up to two pipelines old, so this serves a pipeline_size of 4
TRAY_BYTES = 64 * 2**20
SEGMENT_BYTES = TRAYS * TRAY_BYTES

_GATHERS_IN_FLIGHT = 2  # the copying is this thread's work, so more would overlap nothing
_HEADER = 16  # bytes of a note: the tray, and how many operations the sender has finished
_NO_TRAY = -1

_Access = Callable[[int, Tensor], object]  # takes a neighbour, and the bytes that go to it or come from it


class SharedTransport(DirectTransport):
    name = "shared"

    def __init__(self, group: ProcessGroup, device: torch.device, segments: Mapping[int, Tensor]) -> None:
        super().__init__(group, device)
        self._rank = group.rank()
        self._trays = {rank: segment.view(TRAYS, TRAY_BYTES).unbind() for rank, segment in segments.items()}
        self._near = [peer for peer in self._peers if peer in segments]
        self._far = [peer for peer in self._peers if peer not in segments]
        self._note_tag = new_tag(group)
        self._unfinished: deque[Wait] = deque()
        self._blank_notes: list[Tensor] = []
        self._finished = 0
        self._finished_by_all = 0
        self._last_use = [-1] * TRAYS  # the number of the operation that each tray holds
        self._touched = [0] * TRAYS  # bytes

    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        # Adding this rank's own part to the first neighbour's, rather than copying it first, spares a pass.
        fused = not self._far and wire == shard.dtype
        own = list(within(pieces, self._rank * shard.numel(), shard.numel())) if fused else []

        def read(peer: int, part: Tensor) -> None:
            if not fused or peer != self._near[0]:
                shard.add_(part.view(wire))
                return
            for where, values in own:
                torch.add(part.view(wire)[where], 0 if values is None else values, out=shard[where])
            own.clear()

        def write(peer: int, part: Tensor) -> None:
            pack(pieces, peer * shard.numel(), part.view(wire))

        near = self._post(shard.numel() * wire.itemsize, write, read, alike=False)
        return self._queue(done if fused else self._reduce_with(self._far, pieces, wire, shard), near)

    def gather(self, bucket: Tensor) -> Wait:
        self._finish(self._started + 1 - _GATHERS_IN_FLIGHT)
        shards = bucket.view(torch.uint8).view(self._group.size(), -1)
        near = self._post(
            shards.shape[1],
            write=lambda peer, part: part.copy_(shards[self._rank]),
            read=lambda peer, part: shards[peer].copy_(part),
            alike=True,
        )
        return self._queue(self._gather_with(self._far, bucket), near)

    def buffer_bytes(self) -> int:
        return super().buffer_bytes() + sum(self._touched)

    @property
    def _started(self) -> int:
        return self._finished + len(self._unfinished)

    def _post(self, nbytes: int, write: _Access, read: _Access, alike: bool) -> Wait:
        """Hand `nbytes` to each neighbour, the same to all if `alike`. The result reads what they hand to us."""
        if not self._near:
            return done

        def part(tray: int, writer: int, reader: int) -> Tensor:
            start = 0 if alike else nbytes * sum(rank < reader and rank != writer for rank in self._trays)
            return self._trays[writer][tray][start : start + nbytes]

        inbox = {peer: self._blank_note(_HEADER + nbytes) for peer in self._near}  # gloo accepts a shorter message
        works = [self._receive(note, peer, self._note_tag) for peer, note in inbox.items()]
        tray = self._take_tray(nbytes if alike else nbytes * len(self._near))
        header = torch.tensor([tray, self._finished], device="cpu").view(torch.uint8)
        for peer in self._near:
            note = header
            if tray == _NO_TRAY:
                note = _untouched(_HEADER + nbytes)
                note[:_HEADER] = header
                write(peer, note[_HEADER:])
            elif not alike or peer == self._near[0]:
                write(peer, part(tray, self._rank, peer))
            works.append(self._send(note, peer, self._note_tag))

        def receive() -> None:
            for work in works:
                work.wait()
            headers = {peer: note[:_HEADER].view(torch.int64).tolist() for peer, note in inbox.items()}
            for peer, (theirs, _) in headers.items():
                if theirs == _NO_TRAY:
                    read(peer, inbox[peer][_HEADER : _HEADER + nbytes])
                else:
                    read(peer, part(theirs, peer, self._rank))
                    self._blank_notes.append(inbox[peer])
            self._finished_by_all = min(finished for _, finished in headers.values())

        return receive

    def _blank_note(self, nbytes: int) -> Tensor:
        """Those that got only a header are used again, since mapping memory takes as long as copying a megabyte."""
        note = self._blank_notes.pop() if self._blank_notes else None
        return note if note is not None and len(note) >= nbytes else _untouched(nbytes)

    def _take_tray(self, nbytes: int) -> int:
        for tray, operation in enumerate(self._last_use):
            if operation < self._finished_by_all and nbytes <= TRAY_BYTES:
                self._last_use[tray] = self._started
                self._touched[tray] = max(self._touched[tray], nbytes)
                return tray
        return _NO_TRAY

    def _queue(self, far: Wait, near: Wait) -> Wait:
        def both() -> None:
            far()
            near()

        self._unfinished.append(both)
        count = self._started
        return lambda: self._finish(count)

    def _finish(self, count: int) -> None:
        """Finish the first `count` operations. They finish in order, so that one number tells which trays are free."""
        while self._finished < count:
            operation, self._unfinished[0] = self._unfinished[0], _failed  # gloo may hang on a second wait
            operation()
            self._unfinished.popleft()
            self._finished += 1


def _untouched(nbytes: int) -> Tensor:
    """Memory that costs nothing until it is written, unlike the allocator's, which may be resident already."""
    return torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)


def _failed() -> None:
    raise RuntimeError("an earlier exchange with the other ranks failed or was interrupted; restart the job")
