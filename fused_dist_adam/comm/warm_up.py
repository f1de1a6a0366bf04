"""Uses each process group once before training.

NCCL allocates a communicator's buffers at its first collective, and more at the first one that needs other connections.
Left to itself that would happen inside backward, where memory is at its peak.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from .._platform import torch_private
from . import collectives
from .topology import Topology

_LABEL = "warming up"
_LARGE = 2**22  # elements; NCCL treats larger messages as it does these


def warm_up(topology: Topology, shard_numel: int, scatters: bool, sends_to_owners: bool) -> None:
    """`shard_numel` is that of the largest message, since NCCL chooses its algorithm by size. It is collective."""
    device, shards = topology.device, topology.shards
    assert device is not None
    if all(torch_private.backend_for(group, device) == "gloo" for group in topology.groups):
        return  # gloo connects when a group is made
    whole = torch.zeros(shards * min(shard_numel, -(-_LARGE // shards)), dtype=torch.float32, device=device)
    shard = whole.view(shards, -1)[topology.shard_rank]
    if (group := topology.shard_group) is not None:
        collectives.all_gather(whole, shard, group, _LABEL).wait()
        if scatters:
            collectives.reduce_scatter(torch.empty_like(shard), whole, group, _LABEL).wait()
        if scatters and sends_to_owners:
            collectives.all_to_all(torch.empty_like(whole), whole, group, _LABEL).wait()
    if topology.replica_group is not None:
        collectives.all_reduce(shard, dist.ReduceOp.SUM, topology.replica_group, _LABEL).wait()
    topology.all_reduce(whole, dist.ReduceOp.SUM, _LABEL)
    topology.all_reduce(whole[:1], dist.ReduceOp.MAX, _LABEL)
