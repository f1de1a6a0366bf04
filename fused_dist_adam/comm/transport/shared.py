"""Shards exchanged through shared memory between the ranks on one host, and over gloo with the rest.

A rank writes an operation's data into a free *tray* of its own segment, labels the tray with the operation's number,
and signals its neighbours. To finish the operation it takes their signals and reads their trays. Starting a reduction
must never wait for a peer, so when no tray is free the data is *spilled*: it is sent over gloo, and a neighbour that
finds no label receives it. A spill may outlast the sender's wait, so a collective must follow the last reduction.

The weights themselves stay in private memory. That costs one more copy, but a forked child keeps its
snapshot of them, and the shared memory is a few buckets whatever the size of the model.

A *segment* is an anonymous file (`memfd_create`). It has no name in any directory, so Linux frees it with the last
process that holds it, however that process ends, and the size of `/dev/shm` does not limit it. A peer opens it through
the owner's `/proc/PID/fd`, which the kernel allows only to the same user. Pages cost nothing until they are written.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import glibc
from ...kernels.native import cpu_extension
from .. import collectives
from ..topology import Topology
from ..waits import Deadline, Overdue, Wait, done, followed_by, one_by_one
from . import streaming
from .base import Contents, Grads, Then
from .direct import DirectTransport, new_tag

TRAYS = 8  # a neighbour may be two pipelines behind, so this serves a pipeline_size of 4
TRAY_BYTES = 64 * 2**20

_CLOSE_ON_EXEC = 1
_PATIENCE = 0.002  # seconds of polling before a rank blocks
_TIME_TO_READ = 1.0  # seconds for which `offload()` waits for a neighbour to finish with a tray
_GATHERS_IN_FLIGHT = 2  # the copying is this thread's work, so more would overlap nothing

_Access = Callable[[int, Tensor], object]  # takes a neighbour, and the bytes that go to it or come from it


class Unshareable(Exception):
    """Raised on all ranks alike, with the reason."""


class _Address(NamedTuple):
    host: tuple[str, str]
    path: str
    name: str


def this_host() -> tuple[str, str]:
    """Containers on one machine count as separate hosts, as they do for the network."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")
    except OSError:  # not Linux
        return socket.gethostname(), ""


def share(ranks: Topology) -> dict[int, Tensor]:
    """Give each rank a segment, and return those of all the ranks on this host as bytes. It is collective."""
    if obstacle := next(filter(None, ranks.gather_objects(_missing_extension())), None):
        raise Unshareable(obstacle)
    nbytes = TRAYS * TRAY_BYTES + (1 + TRAYS + ranks.size) * torch.int64.itemsize  # see `_Segment`
    with ExitStack() as cleanup:
        offer: _Address | str
        try:
            offer = _create(nbytes, cleanup)
        except OSError as error:
            offer = f"its rank {ranks.rank} could not create a segment ({error})"
        offers = ranks.gather_objects(offer)
        addresses = [other for other in offers if isinstance(other, _Address)]
        if len(addresses) < len(offers):
            raise Unshareable(next(other for other in offers if isinstance(other, str)))
        if len({address.host for address in addresses}) == len(addresses):
            raise Unshareable("no two of its ranks are on one host")

        host = addresses[ranks.rank].host
        segments, failure = {}, None
        try:
            segments = {rank: _map(other, nbytes) for rank, other in enumerate(addresses) if other.host == host}
        except OSError as error:
            failure = f"its rank {ranks.rank} could not map a segment ({error})"
        failure = next(filter(None, ranks.gather_objects(failure)), None)  # also keeps our file open for the peers
        if failure:
            raise Unshareable(failure)
        return segments


def _create(nbytes: int, cleanup: ExitStack) -> _Address:
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)  # many Python builds lack os.memfd_create
    if create is None:
        raise OSError("the C library has no memfd_create")
    name = f"fused_dist_adam-{secrets.token_hex(16)}"
    descriptor = create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    cleanup.callback(os.close, descriptor)
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, nbytes)
    return _Address(this_host(), f"/proc/{os.getpid()}/fd/{descriptor}", name)


def _map(address: _Address, nbytes: int) -> Tensor:
    if address.name not in os.readlink(address.path):  # in another PID namespace the number means another process
        raise OSError(f"{address.path} is not the peer's segment")
    with open(address.path, "r+b", buffering=0) as file:
        mapping = mmap.mmap(file.fileno(), nbytes)
    mapping.madvise(mmap.MADV_DONTDUMP)  # a core dump would fill in every unused page
    return torch.frombuffer(mapping, dtype=torch.uint8)


def _discard_pages(memory: Tensor) -> bool:
    """Give shared pages back to the system, in all processes that map them. Returns whether the kernel could."""
    return not ctypes.CDLL(None).madvise(
        ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes), mmap.MADV_REMOVE
    )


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
    """A semaphore from each rank to each neighbour, made of counters in their segments.

    A message over gloo costs as much as copying several megabytes, so one is sent only to a rank that has to wait. That
    rank then blocks in gloo, which times out, and raises when a peer dies.
    """

    def __init__(self, group: ProcessGroup, segments: Mapping[int, _Segment]) -> None:
        rank = group.rank()
        self._group = group
        self._tag = new_tag(group)
        self._to = {peer: Counter(segments[peer].signals[rank]) for peer in segments if peer != rank}
        self._from = {peer: Counter(segments[rank].signals[peer]) for peer in segments if peer != rank}

    def give(self, peer: int, label: str) -> collectives.Pending | None:
        """This does not block. It returns the message that wakes the peer, if one was needed."""
        return collectives.send(_byte(), peer, self._tag, self._group, label) if self._to[peer].add(1) < 0 else None

    def take(self, peer: int, label: str) -> Iterator[Wait]:
        counter, deadline = self._from[peer], time.monotonic() + _PATIENCE
        while not counter.value and time.monotonic() < deadline:
            os.sched_yield()
        if not counter.add(-1):
            yield collectives.receive(_byte(), peer, self._tag, self._group, label).wait
            counter.add(0)  # orders our reads after the peer's writes, whatever gloo does


def _byte() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _missing_extension() -> str | None:
    """Why this rank cannot use the transport's native parts, if it cannot."""
    with suppress(RuntimeError, ImportError):
        if {"fetch_add", "stream"} <= vars(cpu_extension()).keys():
            return None
    return "a rank lacks this version's CPU extension, which needs a C++17 compiler at install time"


class _Segment:
    """Only its owner writes the trays, their labels and `finished`."""

    def __init__(self, memory: Tensor) -> None:
        self.trays = memory[: TRAYS * TRAY_BYTES].view(TRAYS, -1).unbind()
        words = memory[TRAYS * TRAY_BYTES :].view(torch.int64)
        self.finished = Counter(words[0])
        self.labels = [Counter(word) for word in words[1 : 1 + TRAYS]]  # operations are numbered from 1
        self.signals = words[1 + TRAYS :]  # one for each rank of the group

    def tray_of(self, operation: int) -> Tensor | None:
        return next(
            (tray for tray, label in zip(self.trays, self.labels, strict=True) if label.value == operation), None
        )


class SharedTransport(DirectTransport):
    name = "shared"
    reads_late = True
    is_background = False

    def __init__(self, group: ProcessGroup, device: torch.device, segments: Mapping[int, Tensor]) -> None:
        super().__init__(group, device)
        self._rank = group.rank()
        self._segments = {rank: _Segment(memory) for rank, memory in segments.items()}
        self._signals = Signals(group, self._segments)
        self._near = [peer for peer in self._peers if peer in segments]
        self._far = [peer for peer in self._peers if peer not in segments]
        self.sums_at_owner = bool(self._far)  # within a host nothing is sent, and a sum of one dtype is quicker
        self._spill_tag = new_tag(group)
        self._spills: deque[tuple[int, collectives.Pending]] = deque()  # with their operations
        self._unfinished: deque[Wait] = deque()
        self._finished = 0
        self._touched = [0] * TRAYS  # bytes

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        nbytes = shard.numel() * wire.itemsize
        if not 0 < nbytes * len(self._near) <= TRAY_BYTES:
            return followed_by(self._queue(super().reduce(contents, grads, wire, shard)), then)
        # Adding this rank's own part to the first neighbour's, rather than copying it first, spares a pass.
        fused = not self._far and wire == shard.dtype
        own = list(contents.within(grads, self._rank * shard.numel(), shard.numel())) if fused else []

        def read(peer: int, part: Tensor) -> None:
            if not fused or peer != self._near[0]:
                shard.add_(part.view(wire))
                return
            for where, values in own:
                streaming.add(shard[where], part.view(wire)[where], values)
            own.clear()

        def write(peer: int, part: Tensor) -> None:
            streaming.pack(contents, grads, peer * shard.numel(), part.view(wire))

        near = self._post(nbytes, write, read, contents.label, alike=False)
        far = done if fused else self._reduce_with(self._far, contents, grads, wire, shard)
        return followed_by(self._queue(far, near), then)

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        shards = whole.view(torch.uint8).view(self._group.size(), -1)
        if not self._near or shards.shape[1] > TRAY_BYTES:
            return super().gather(whole, own, label)
        self._finish(self._started + 1 - _GATHERS_IN_FLIGHT)
        near = self._post(
            shards.shape[1],
            write=lambda peer, part: streaming.copy(part, shards[self._rank]),
            read=lambda peer, part: streaming.copy(shards[peer], part),
            label=label,
            alike=True,
        )
        far = self._gather_with(self._far, whole, label)  # it is not queued, since the network can overlap more
        return one_by_one([far, self._queue(near)])

    def buffer_bytes(self) -> int:
        return super().buffer_bytes() + sum(self._touched)

    def release_buffers(self) -> None:
        """A neighbour may still be reading the last gather. A tray stays if that takes long, as under overlap."""
        super().release_buffers()
        deadline = time.monotonic() + _TIME_TO_READ
        while self._near and self._read_by_all() < self._finished and time.monotonic() < deadline:
            time.sleep(_PATIENCE)
        own = self._segments[self._rank]
        for index, (tray, label) in enumerate(zip(own.trays, own.labels, strict=True)):
            if self._touched[index] and label.value <= self._read_by_all() and _discard_pages(tray):
                self._touched[index] = 0

    @property
    def _started(self) -> int:
        return self._finished + len(self._unfinished)

    def _post(self, nbytes: int, write: _Access, read: _Access, label: str, alike: bool) -> Wait:
        """Hand `nbytes` to each neighbour, the same to all if `alike`. The result reads what they hand to us."""

        def part(tray: Tensor, writer: int, reader: int) -> Tensor:
            start = 0 if alike else nbytes * sum(rank < reader and rank != writer for rank in self._segments)
            return tray[start : start + nbytes]

        operation, total = self._started + 1, nbytes if alike else nbytes * len(self._near)
        tray = self._take_tray(operation, total)
        outbox = glibc.lasting_zeros(total, torch.uint8, self.device) if tray is None else tray
        wakings = []
        for peer in self._near:
            if not alike or peer == self._near[0]:
                write(peer, part(outbox, self._rank, peer))
            if tray is None:
                spill = collectives.send(part(outbox, self._rank, peer), peer, self._spill_tag, self._group, label)
                self._spills.append((operation, spill))
            wakings.append(self._signals.give(peer, label))

        def receive() -> Iterator[Wait]:
            for peer in self._near:
                yield from self._signals.take(peer, label)
                if (theirs := self._segments[peer].tray_of(operation)) is not None:
                    read(peer, part(theirs, peer, self._rank))
                else:
                    spilled = glibc.lasting_zeros(nbytes, torch.uint8, self.device)
                    yield collectives.receive(spilled, peer, self._spill_tag, self._group, label).wait
                    read(peer, spilled)
            for waking in filter(None, wakings):
                yield waking.wait

        return one_by_one(receive())

    def _read_by_all(self) -> int:
        """The last operation that every neighbour has finished."""
        return min(self._segments[peer].finished.value for peer in self._near)

    def _take_tray(self, operation: int, nbytes: int) -> Tensor | None:
        read_by_all = self._read_by_all()
        while self._spills and self._spills[0][0] <= read_by_all:
            self._spills.popleft()[1].wait()
        own = self._segments[self._rank]
        for index, label in enumerate(own.labels):
            if (held := label.value) <= read_by_all:
                label.add(operation - held)
                self._touched[index] = max(self._touched[index], nbytes)
                return own.trays[index]
        return None

    def _queue(self, *waits: Wait) -> Wait:
        self._unfinished.append(one_by_one(waits))
        return functools.partial(self._finish, self._started)

    def _finish(self, count: int, deadline: Deadline | None = None) -> None:
        """Finish the first `count` operations. They finish in order, so that one number tells which trays are free."""
        while self._finished < count:
            operation, self._unfinished[0] = self._unfinished[0], _failed  # unless it is only overdue
            try:
                operation(deadline)
            except Overdue:
                self._unfinished[0] = operation
                raise
            self._unfinished.popleft()
            self._finished += 1
            self._segments[self._rank].finished.add(1)


def _failed(deadline: Deadline | None = None, /) -> None:
    raise RuntimeError("an earlier exchange with the other ranks failed or was interrupted; restart the job")
