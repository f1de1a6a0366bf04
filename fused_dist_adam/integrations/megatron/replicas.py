"""Gives the buckets of Megatron's DDP a smaller shard group, and follows each reduce-scatter with an all-reduce.

Megatron's own `num_distributed_optimizer_instances` is fixed when its groups are made, and is the same for experts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from ...comm import collectives


def redirect(bucket_groups: Sequence[Any], shard_group: ProcessGroup, replica_group: ProcessGroup | None) -> None:
    relay = None if replica_group is None else _Relay(replica_group)
    for buckets in bucket_groups:
        buckets.intra_distributed_optimizer_instance_group = shard_group
        buckets.intra_distributed_optimizer_instance_size = shard_group.size()
        buckets.intra_distributed_optimizer_instance_rank = shard_group.rank()
        buckets.cached_param_buffer_shard_list = [None] * len(buckets.buckets)
        buckets.cached_grad_buffer_shard_list = [None] * len(buckets.buckets)
        vars(buckets).pop("start_grad_sync", None)
        if relay is not None:
            buckets.start_grad_sync = functools.partial(relay.start, buckets)


class _Reduction:
    """Stands in for the handle of a reduce-scatter, and is complete once the replicas are summed too."""

    def __init__(self, buckets: Any, whole: bool, group: ProcessGroup) -> None:
        self._scatter = buckets.grad_reduce_handle
        self._op = dist.ReduceOp.AVG if buckets.ddp_config.average_in_collective else dist.ReduceOp.SUM
        self._group = group
        shards, rank = (
            buckets.intra_distributed_optimizer_instance_size,
            buckets.intra_distributed_optimizer_instance_rank,
        )
        self._parts = [b.grad_data if whole else b.grad_data.view(shards, -1)[rank] for b in buckets.buckets]
        self._works: list[Any] | None = None

    def advance(self) -> None:
        if self._works is None:
            if self._scatter is not None:
                self._scatter.wait()  # on NCCL this orders the stream, and does not block the host
            self._works = [
                collectives.all_reduce(part, self._op, self._group, "Megatron's bucket") for part in self._parts
            ]

    def wait(self) -> None:
        self.advance()
        while self._works:
            self._works.pop().wait()


class _Relay:
    """A bucket's all-reduce starts with the next bucket's reduce-scatter, so that both overlap backward."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._previous: _Reduction | None = None

    def start(self, buckets: Any, force_all_reduce: bool | None = False) -> None:
        type(buckets).start_grad_sync(buckets, force_all_reduce=force_all_reduce)
        if isinstance(buckets.grad_reduce_handle, _Reduction):  # in the first step, Megatron may ask twice
            return
        reduction = _Reduction(buckets, bool(force_all_reduce), self._group)
        if buckets.grad_reduce_handle is None:  # without overlap_grad_reduce
            reduction.wait()
            return
        if self._previous is not None:
            self._previous.advance()
        buckets.grad_reduce_handle = self._previous = reduction
