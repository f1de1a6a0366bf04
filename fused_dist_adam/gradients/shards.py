"""This rank's lasting part of the summed gradients, and the reductions on their way into it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from .._platform.cuda import StreamOrder
from ..comm import collectives
from ..comm.topology import Topology
from ..comm.transport import Buffer, Grads, Wait, done
from ..storage.buckets import Bucket, Message
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .aliases import Watched, report_edits
from .backlog import Backlog
from .status import RoundStatus, Sent


class _Reduction:
    """One message on its way from local gradients to a sum over all ranks."""

    __slots__ = ("across_replicas", "add", "addend", "bucket", "grads", "message", "shard", "wait", "watched", "wire")
    wait: Wait
    across_replicas: collectives.Pending

    def __init__(
        self, bucket: Bucket, message: Message, shard: Tensor, grads: Grads, wire: torch.dtype, add: bool
    ) -> None:
        self.bucket, self.message, self.shard, self.grads, self.wire, self.add = (
            bucket,
            message,
            shard,
            grads,
            wire,
            add,
        )
        self.addend: Buffer | None = None  # where the sum lands, when the shard already holds an earlier one
        self.watched: Sequence[Watched | None] = ()  # gradients that no later message reads


class Shards:
    def __init__(self, sharding: Sharding, status: RoundStatus, streams: StreamOrder) -> None:
        self._sharding = sharding
        self._transport = sharding.transport
        self._replica_group = sharding.topology.replica_group
        self._depth = sharding.options.pipeline_size
        self._streams = streams
        self._status = status
        self._of_bucket: dict[Bucket, Tensor] = {}
        self._of_message: dict[Bucket, Sequence[Tensor]] = {}
        self._of_row: dict[int, Tensor] = {}
        self._backlog = Backlog(self._depth)
        self._queued: deque[_Reduction] = deque()  # a reduction passes through these three in turn
        self._in_flight: deque[_Reduction] = deque()
        self._across_replicas: deque[_Reduction] = deque()

    @property
    def nbytes(self) -> int:
        """Of the shards, and of the local gradients in the backlog."""
        queued = {id(grad): grad.nbytes for each in self._queued for grad in each.grads if grad is not None}
        return sum(shards.nbytes for shards in self._of_bucket.values()) + sum(queued.values())

    def of_bucket(self, bucket: Bucket) -> Tensor:
        """The shards of the bucket's messages, end to end."""
        if bucket not in self._of_bucket:
            layout = bucket.layout
            with torch.inference_mode(False):
                shards = glibc.lasting_zeros(
                    layout.messages * layout.shard_numel, bucket.precision.grad, self._sharding.device
                )
            self._of_bucket[bucket] = shards
            self._of_message[bucket] = shards.split(layout.shard_numel)
            for info in bucket.infos:
                start = info.fragments[0].offset if info.fragments else 0
                self._of_row[info.row] = shards[start : start + info.owned]
        return self._of_bucket[bucket]

    def of_param(self, info: ParamInfo) -> Tensor:
        """The parameter's fragments, end to end."""
        if info.row not in self._of_row:
            self.of_bucket(self._sharding.placement.bucket_of[info.row])
        return self._of_row[info.row]

    def free(self) -> None:
        """Their next use allocates them again."""
        self._of_bucket, self._of_message, self._of_row = {}, {}, {}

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

    def drain(self) -> None:
        while self._queued:
            self._launch(may_wait=True)
        self._backlog.reset()
        while self._in_flight:
            self._retire()
        while self._across_replicas:
            reduction = self._across_replicas.popleft()
            reduction.across_replicas.wait()
            if (narrowed := _between_replicas(reduction)) is not reduction.shard:
                reduction.shard.copy_(narrowed.clone())

    def _launch(self, may_wait: bool) -> None:
        while may_wait and len(self._in_flight) >= self._depth:
            self._retire()
        reduction, transport = self._queued[0], self._transport  # it stays queued if its buffers cannot be allocated
        target, grads, then = reduction.shard, reduction.grads, done
        if self._streams.is_gpu:
            self._streams.protect(grads)
        if reduction.add:
            reduction.addend = reduction.addend or transport.pool.take(target.nbytes)
            target = reduction.addend.flat(target.numel(), target.dtype)
        if reduction.add or self._replica_group is not None:
            then = functools.partial(_after_scatter, reduction, target, self._sharding.topology)
        message = reduction.message
        reduction.wait = transport.reduce(
            message.contents, reduction.bucket.cut(message, grads), reduction.wire, target, then
        )
        reduction.grads = ()
        self._in_flight.append(self._queued.popleft())
        if not transport.reads_late:
            self._check_watched(reduction)

    def _retire(self) -> None:
        reduction = self._in_flight.popleft()
        wait, reduction.wait = reduction.wait, done  # it refers to the reduction, and to the gradients
        wait()
        if reduction.watched:
            self._check_watched(reduction)
        if reduction.addend is not None:
            self._transport.pool.give_back(reduction.addend)
        if self._replica_group is not None:
            self._across_replicas.append(reduction)

    def _check_watched(self, reduction: _Reduction) -> None:
        if not self._status.has_failed:
            report_edits(reduction.watched, self._status)
        reduction.watched = ()


def _after_scatter(reduction: _Reduction, total: Tensor, topology: Topology) -> None:
    """`total` is the sum over the shard group. See Note [One order across groups] in comm/sequencer.py."""
    shard = reduction.shard
    if reduction.add and topology.replica_rank == 0:  # all replicas hold the earlier sum, and it must count once
        shard.add_(total)
    elif reduction.add:
        shard.copy_(total)
    if (group := topology.replica_group) is not None:
        if (sent := _between_replicas(reduction)) is not shard:
            sent.copy_(shard.to(sent.dtype))
        reduction.across_replicas = collectives.all_reduce(sent, dist.ReduceOp.SUM, group, reduction.bucket.name)


def _between_replicas(reduction: _Reduction) -> Tensor:
    """What the replicas all-reduce. With a narrow `grad_sync_dtype` it borrows the front of the shard's memory."""
    shard, wire = reduction.shard, reduction.bucket.wire_dtype
    return shard.view(wire)[: shard.numel()] if wire.itemsize < shard.itemsize else shard
