"""Uses each process group before training, as training will.

NCCL chooses an algorithm for each collective by its size, and connects that algorithm and allocates its buffers at the
first use. Left to itself that would happen inside backward, where memory is at its peak.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from .._platform import torch_private
from . import collectives
from .topology import Topology

_LABEL = "warming up"


def warm_up(
    topology: Topology, shards: Iterable[tuple[int, torch.dtype]], scatters: bool, sends_to_owners: bool
) -> None:
    """`shards` has the length of each message's shard, with each dtype in which it travels. It is collective."""
    device = topology.device
    assert device is not None
    if all(torch_private.backend_for(group, device) == "gloo" for group in topology.groups):
        return  # gloo connects when a group is made
    # Of sizes within a factor of two, the largest stands for all. The longest goes first, so that its memory is reused.
    ascending = sorted(shards, key=lambda shard: shard[0])
    for numel, dtype in reversed({(n.bit_length(), dtype): (n, dtype) for n, dtype in ascending}.values()):
        whole = torch.zeros(topology.shards * numel, dtype=dtype, device=device)
        shard = whole.view(topology.shards, numel)[topology.shard_rank]
        if (group := topology.shard_group) is not None:
            collectives.all_gather(whole, shard, group, _LABEL).wait()
            if scatters:
                collectives.reduce_scatter(torch.empty_like(shard), whole, group, _LABEL).wait()
            if scatters and sends_to_owners:
                collectives.all_to_all(torch.empty_like(whole), whole, group, _LABEL).wait()
        if topology.replica_group is not None:
            collectives.all_reduce(shard, dist.ReduceOp.SUM, topology.replica_group, _LABEL).wait()
        topology.all_reduce(whole, dist.ReduceOp.SUM, _LABEL)
        del whole, shard
    topology.all_reduce(torch.zeros(1, dtype=torch.float32, device=device), dist.ReduceOp.MAX, _LABEL)
