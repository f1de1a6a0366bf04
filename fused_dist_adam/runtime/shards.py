"""This rank's lasting part of the summed gradients, and the reductions on their way into it.

Note [Rounded shards]
---------------------
With 8-bit state, the shard of a bf16 gradient is bf16. Each message is summed over all ranks in an fp32 buffer, and
rounded once. A further backward must not be added in bf16, so the bucket's shard is then widened to fp32, until it has
gone without that for a while. A gradient's first sum is rounded even then, so that the width changes no result.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from .._platform.cuda import StreamOrder, is_capturing
from ..comm import collectives
from ..comm.topology import Topology
from ..comm.transport import Buffer, Grads, Wait, done
from ..domain import Domain
from ..gradients.aliases import Watched, report_edits
from ..gradients.status import RoundStatus, Sent
from ..plan.backlog import Backlog
from ..state.buckets import Bucket, Message
from ..state.param_info import ParamInfo

_STAYS_WIDE = 3  # gradients


class _Reduction:
    """One message on its way from local gradients to a sum over all ranks."""

    wait: Wait
    across_replicas: collectives.Pending

    def __init__(
        self, bucket: Bucket, message: Message, shard: Tensor, grads: Grads, wire: torch.dtype, add: bool
    ) -> None:
        self.bucket, self.message, self.shard, self.grads, self.wire = bucket, message, shard, grads, wire
        self.add = add
        self.rounds = bucket.rounds_gradients and not add  # see Note [Rounded shards]
        self.buffer: Buffer | None = None  # where the sum lands, if it is to be added to the shard, or rounded
        self.total = shard  # where the sum over all ranks ends up, before any rounding
        self.watched: Sequence[Watched | None] = ()  # gradients that no later message reads
        self.followers: tuple[Callable[[], None], ...] = ()  # other collectives, which are launched straight after it


class Shards:
    def __init__(self, domain: Domain, status: RoundStatus, streams: StreamOrder) -> None:
        self._domain = domain
        self._transport = domain.transport
        self._replica_group = domain.topology.replica_group
        self._depth = domain.options.pipeline_size
        self._streams = streams
        self._status = status
        self._of_bucket: dict[Bucket, Tensor] = {}
        self._of_message: dict[Bucket, Sequence[Tensor]] = {}
        self._of_row: dict[int, Tensor] = {}
        self._wide: dict[Bucket, int] = {}  # rounded shards that are fp32, and for how many more gradients
        self._dtypes: tuple[int, list[torch.dtype]] = -1, []  # for a version of `domain`
        self._parts: tuple[int, list[Tensor | None]] = -1, []  # the same
        self._first_sums: list[ParamInfo] = []  # in buckets that are being added to, so they are rounded afterwards
        self._backlog = Backlog(self._depth)
        self._queued: deque[_Reduction] = deque()  # a reduction passes through these three in turn
        self._in_flight: deque[_Reduction] = deque()
        self._across_replicas: deque[_Reduction] = deque()

    @property
    def nbytes(self) -> int:
        """Of the shards, and of the local gradients in the backlog."""
        queued = {id(grad): grad.nbytes for each in self._queued for grad in each.grads if grad is not None}
        return sum(shards.nbytes for shards in self._of_bucket.values()) + sum(queued.values())

    def dtype_of(self, bucket: Bucket) -> torch.dtype:
        return torch.bfloat16 if bucket.rounds_gradients and bucket not in self._wide else bucket.precision.grad

    def dtypes(self) -> list[torch.dtype]:
        """By row."""
        domain = self._domain
        if self._dtypes[0] != domain.version:
            buckets = domain.placement.bucket_of
            dtypes = [self.dtype_of(buckets[i.row]) if i.is_placed else i.precision.grad for i in domain.infos]
            self._dtypes = domain.version, dtypes
        return self._dtypes[1]

    def parts(self) -> list[Tensor | None]:
        """`of_param` by row."""
        domain = self._domain
        if self._parts[0] != domain.version:
            parts = [self.of_param(info) if info.is_placed else None for info in domain.infos]
            self._parts = domain.version, parts
        return self._parts[1]

    def of_bucket(self, bucket: Bucket) -> Tensor:
        """The shards of the bucket's messages, end to end."""
        return self._of_bucket[bucket] if bucket in self._of_bucket else self._allocate(bucket, self.dtype_of(bucket))

    def widen(self, bucket: Bucket) -> None:
        """Call this before adding to the bucket's shards. See Note [Rounded shards]."""
        if self.dtype_of(bucket) != bucket.precision.grad:
            if self._is_captured():
                raise RuntimeError(
                    "accumulating widens AdamW8bit's gradient shards, whose addresses a CUDA graph holds. Run the same "
                    "accumulation eagerly just before the capture"
                )
            narrow = self.of_bucket(bucket)
            self._allocate(bucket, bucket.precision.grad).copy_(narrow)
            self._domain.version += 1
        if bucket.rounds_gradients:
            self._wide[bucket] = _STAYS_WIDE

    def of_param(self, info: ParamInfo) -> Tensor:
        """The parameter's fragments, end to end."""
        if info.row not in self._of_row:
            self.of_bucket(self._domain.placement.bucket_of[info.row])
        return self._of_row[info.row]

    def start_sum(self, bucket: Bucket, info: ParamInfo) -> None:
        """Prepare for a first gradient, in a bucket whose other members are added to."""
        self.of_param(info).zero_()
        if bucket.rounds_gradients:
            self._first_sums.append(info)

    def free(self) -> None:
        """Their next use allocates them again."""
        self._of_bucket, self._of_message, self._of_row, self._parts = {}, {}, {}, (-1, [])

    def reduce(
        self,
        bucket: Bucket,
        grads: Grads,
        watched: Sequence[Watched | None],
        wire: torch.dtype,
        add: bool,
        may_wait: bool,
        sent: Sent,
    ) -> None:
        """Sum one local gradient for each member over all ranks, onto the shards if `add` is true."""
        if not add and bucket in self._wide:
            self._narrow_in_time(bucket)
        if bucket not in self._of_message:
            self.of_bucket(bucket)
        sent.last = bucket
        for message, shard in zip(bucket.messages, self._of_message[bucket], strict=True):
            self._queued.append(_Reduction(bucket, message, shard, grads, wire, add))
        self._queued[-1].watched = watched
        if len(bucket.messages) > self._backlog.limit and self._transport.spreads_launches:
            self._backlog.limit = len(bucket.messages)
        for _ in range(self._backlog.add(len(bucket.messages), may_wait)):
            self._launch(may_wait)

    def in_turn(self, start: Callable[[], None], may_wait: bool) -> None:
        """Launch another collective after the queued messages, whose number differs between the ranks."""
        if not self._queued:
            start()
            self._backlog.add(0, may_wait)
            return
        self._queued[-1].followers += (start,)
        for _ in range(self._backlog.add(0, may_wait)):
            self._launch(may_wait)

    def drain(self) -> None:
        while self._queued:
            self._launch(may_wait=True)
        self._backlog.reset()
        while self._in_flight:
            self._retire()
        while self._across_replicas:
            self._retire_across_replicas()
        while self._first_sums:
            part = self.of_param(self._first_sums.pop())
            part.copy_(part.bfloat16())

    def _allocate(self, bucket: Bucket, dtype: torch.dtype) -> Tensor:
        layout = bucket.layout
        with torch.inference_mode(False):
            shards = glibc.lasting_zeros(layout.messages * layout.shard_numel, dtype, self._domain.device)
        self._of_bucket[bucket], self._parts = shards, (-1, [])
        self._of_message[bucket] = shards.split(layout.shard_numel)
        for info in bucket.infos:
            start = info.fragments[0].offset if info.fragments else 0
            self._of_row[info.row] = shards[start : start + info.owned]
        return shards

    def _is_captured(self) -> bool:
        return self._domain.is_in_a_graph or is_capturing(self._domain.device)

    def _narrow_in_time(self, bucket: Bucket) -> None:
        self._wide[bucket] -= 1
        if self._wide[bucket] <= 0 and not self._is_captured():
            self._allocate(bucket, torch.bfloat16)
            del self._wide[bucket]
            self._domain.version += 1

    def _launch(self, may_wait: bool) -> None:
        while may_wait and len(self._in_flight) >= self._depth:
            self._retire()
        while may_wait and len(self._across_replicas) > self._depth and self._queued[0].rounds:  # each holds a buffer
            self._retire_across_replicas()
        reduction, transport = self._queued[0], self._transport  # it stays queued if its buffers cannot be allocated
        target, grads, then = reduction.shard, reduction.grads, done
        if self._streams.is_gpu:
            self._streams.protect(grads)
        if reduction.add or reduction.rounds:
            numel, dtype = target.numel(), reduction.bucket.precision.grad
            reduction.buffer = reduction.buffer or transport.pool.take(numel * dtype.itemsize)
            target = reduction.buffer.flat(numel, dtype)
            reduction.total = target if reduction.rounds else reduction.shard
        if reduction.add or self._replica_group is not None:
            then = functools.partial(_after_scatter, reduction, target, self._domain.topology)
        message = reduction.message
        reduction.wait = transport.reduce(
            message.contents, reduction.bucket.cut(message, grads), reduction.wire, target, then
        )
        reduction.grads = ()
        self._in_flight.append(self._queued.popleft())
        for start in reduction.followers:
            start()
        if not transport.reads_late:
            self._check_watched(reduction)

    def _retire(self) -> None:
        reduction = self._in_flight.popleft()
        wait, reduction.wait = reduction.wait, done  # it refers to the reduction, and to the gradients
        wait()
        if reduction.watched:
            self._check_watched(reduction)
        if self._replica_group is None or reduction.add:
            self._release_buffer(reduction)
        if self._replica_group is not None:
            self._across_replicas.append(reduction)

    def _retire_across_replicas(self) -> None:
        reduction = self._across_replicas.popleft()
        reduction.across_replicas.wait()
        if (narrowed := _between_replicas(reduction)) is not reduction.total:
            reduction.total.copy_(narrowed.clone())
        self._release_buffer(reduction)

    def _release_buffer(self, reduction: _Reduction) -> None:
        if reduction.buffer is not None:
            shard, total = reduction.shard, reduction.total
            if reduction.rounds:
                shard.copy_(total.bfloat16() if shard.dtype == total.dtype else total)
            self._transport.pool.give_back(reduction.buffer)
            reduction.buffer = None

    def _check_watched(self, reduction: _Reduction) -> None:
        if not self._status.has_failed:
            report_edits(reduction.watched, self._status)
        reduction.watched = ()


def _after_scatter(reduction: _Reduction, partial: Tensor, topology: Topology) -> None:
    """`partial` is the sum over the shard group. See Note [One order across groups] in comm/sequencer.py."""
    total = reduction.total
    if reduction.add and topology.replica_rank == 0:  # all replicas hold the earlier sum, and it must count once
        total.add_(partial)
    elif reduction.add:
        total.copy_(partial)
    if (group := topology.replica_group) is not None:
        if (sent := _between_replicas(reduction)) is not total:
            sent.copy_(total.to(sent.dtype))
        reduction.across_replicas = collectives.all_reduce(sent, dist.ReduceOp.SUM, group, reduction.bucket.name)


def _between_replicas(reduction: _Reduction) -> Tensor:
    """What the replicas all-reduce. With a narrow `grad_sync_dtype` it borrows the front of the sum's memory."""
    total, wire = reduction.total, reduction.bucket.wire_dtype
    return total.view(wire)[: total.numel()] if wire.itemsize < total.itemsize else total
