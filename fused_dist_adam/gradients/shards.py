"""This rank's persistent part of the summed gradients, and the reductions on their way into it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import glibc
from ..comm.transport import Wait
from ..storage.buckets import Block
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from .aliases import Watch


class _InFlight(NamedTuple):
    wait: Wait
    shard: Tensor
    addend: Tensor | None  # where the reduction lands, when the shard already holds a sum
    reading: Sequence[ParamInfo]  # those whose local gradients are read for the last time by the wait


class Shards:
    def __init__(self, sharding: Sharding, watch: Watch) -> None:
        self._sharding = sharding
        self._watch = watch
        self._buffers: dict[Block, Tensor] = {}
        self._parts: dict[int, Tensor] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._across_replicas: list[dist.Work] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def buffer(self, block: Block) -> Tensor:
        """The block's shards, end to end."""
        if block not in self._buffers:
            numel = block.layout.buckets * block.layout.shard_numel
            with torch.inference_mode(False):
                buffer = glibc.lasting_zeros(numel, block.precision.grad, self._sharding.device)
            self._buffers[block] = buffer
            for info in block.infos:
                start = info.fragments[0].offset if info.fragments else 0
                self._parts[info.row] = buffer[start : start + info.owned]
        return self._buffers[block]

    def part(self, info: ParamInfo) -> Tensor:
        """The info's fragments, end to end."""
        if info.row not in self._parts:
            self.buffer(self._sharding.block_of[info.row])
        return self._parts[info.row]

    def reduce(self, block: Block, flats: Sequence[Tensor | None], add: bool, may_wait: bool) -> None:
        """Start summing one local gradient for each member over all ranks, onto the shards if `add` is true."""
        transport = self._sharding.transport
        for bucket, shard in enumerate(self.buffer(block).view(block.layout.buckets, -1)):
            while may_wait and len(self._in_flight) >= self._sharding.options.pipeline_size:
                self._retire()
            addend = transport.pool.take(shard.numel(), shard.dtype) if add else None
            wait = transport.reduce(block.pieces(bucket, flats), block.wire_dtype, shard if addend is None else addend)
            is_last_read = transport.reads_late and bucket == block.layout.buckets - 1
            self._in_flight.append(_InFlight(wait, shard, addend, block.infos if is_last_read else ()))
        if not transport.reads_late:
            self._watch.end(*block.infos)

    def drain(self) -> None:
        while self._in_flight:
            self._retire()
        for work in self._across_replicas:
            work.wait()
        self._across_replicas.clear()

    def _retire(self) -> None:
        topology = self._sharding.topology
        wait, shard, addend, reading = self._in_flight.popleft()
        wait()
        self._watch.end(*reading)
        if addend is not None:
            if topology.replica_rank == 0:  # all replicas hold the earlier sum, and it must count once
                shard.add_(addend)
            else:
                shard.copy_(addend)
            self._sharding.transport.pool.give_back(addend)
        if topology.replica_group is not None:
            self._across_replicas.append(dist.all_reduce(shard, group=topology.replica_group, async_op=True))
