"""This rank's lasting part of the summed gradients, and the reductions on their way into it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from ..comm import collectives
from ..comm.transport import Buffer, Grads, Wait
from ..storage.buckets import Bucket
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .aliases import Watched, report_edits
from .status import RoundStatus


class _InFlight(NamedTuple):
    wait: Wait
    label: str
    shard: Tensor
    addend: Buffer | None  # where the reduction lands, when the shard already holds a sum
    watched: Sequence[Watched | None]  # local gradients that the wait reads for the last time


class Shards:
    def __init__(self, sharding: Sharding, status: RoundStatus) -> None:
        self._sharding = sharding
        self._status = status
        self._of_bucket: dict[Bucket, Tensor] = {}
        self._of_message: dict[Bucket, Sequence[Tensor]] = {}
        self._of_row: dict[int, Tensor] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._across_replicas: list[collectives.Pending] = []

    @property
    def nbytes(self) -> int:
        return sum(shards.nbytes for shards in self._of_bucket.values())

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

    def reduce(
        self, bucket: Bucket, grads: Grads, watched: Sequence[Watched | None], add: bool, may_wait: bool
    ) -> None:
        """Start summing one local gradient for each member over all ranks, onto the shards if `add` is true."""
        transport, depth = self._sharding.transport, self._sharding.options.pipeline_size
        self.of_bucket(bucket)
        for message, shard in zip(bucket.messages, self._of_message[bucket], strict=True):
            while may_wait and len(self._in_flight) >= depth:
                self._retire()
            addend = transport.pool.take(shard.nbytes) if add else None
            target = shard if addend is None else addend.flat(shard.numel(), shard.dtype)
            wait = transport.reduce(message.contents, bucket.cut(message, grads), bucket.wire_dtype, target)
            is_last_read = transport.reads_late and message is bucket.messages[-1]
            self._in_flight.append(_InFlight(wait, bucket.name, shard, addend, watched if is_last_read else ()))
        if not transport.reads_late:
            report_edits(watched, self._status)

    def drain(self) -> None:
        while self._in_flight:
            self._retire()
        for pending in self._across_replicas:
            pending.wait()
        self._across_replicas.clear()

    def _retire(self) -> None:
        topology = self._sharding.topology
        wait, label, shard, addend, watched = self._in_flight.popleft()
        wait()
        if watched and not self._status.has_failed:
            report_edits(watched, self._status)
        if addend is not None:
            if topology.replica_rank == 0:  # all replicas hold the earlier sum, and it must count once
                shard.add_(addend.flat(shard.numel(), shard.dtype))
            else:
                shard.copy_(addend.flat(shard.numel(), shard.dtype))
            self._sharding.transport.pool.give_back(addend)
        if topology.replica_group is not None:
            self._across_replicas.append(
                collectives.all_reduce(shard, dist.ReduceOp.SUM, topology.replica_group, label)
            )
