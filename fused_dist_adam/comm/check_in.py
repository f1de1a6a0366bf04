"""The small exchanges with which `step()` and `grad_sync()` start, kept from pairing up with backward's.

Gloo pairs two ranks' collectives by their kind and by their count on the group, and does not compare sizes. If one rank
skips `step()`, an all-reduce of its next backward would meet the others' exchange, and gloo would abort the process or
mix their bytes. So on gloo these exchanges are all-gathers, which backward never uses: the ranks wait instead, and the
wait is reported. They also have one size, and start with their purpose, so that two different ones raise at once.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from . import collectives
from .pending import blocks_host
from .progress import CAUSES, START_OF_STEP, summary
from .topology import Topology

GRAD_SYNC = "grad_sync()"
_PURPOSES = (START_OF_STEP, GRAD_SYNC)
_LENGTH = 32


def maximum_over_ranks(topology: Topology, values: Tensor, purpose: str) -> Tensor:
    """`values` are a few fp64 numbers, and may be overwritten."""
    for group in topology.groups:
        if blocks_host(group) and (values.is_cpu or torch_private.backend_for(group, values.device) == "gloo"):
            values = _by_all_gather(group, values, purpose)
        else:
            collectives.all_reduce(values, dist.ReduceOp.MAX, group, purpose).wait()
    return values


def _by_all_gather(group: dist.ProcessGroup, values: Tensor, purpose: str) -> Tensor:
    count = values.numel()
    assert count < _LENGTH
    mine = torch.constant_pad_nd(values.cpu(), (1, _LENGTH - 1 - count), _PURPOSES.index(purpose))
    rows = mine.new_empty(group.size(), _LENGTH)
    collectives.all_gather(rows.view(-1), mine, group, purpose).wait()
    purposes = rows[:, 0].tolist()
    if len(set(purposes)) > 1:
        ranks = dist.get_process_group_ranks(group)
        places = {rank: f"at {_PURPOSES[int(index)]}" for rank, index in zip(ranks, purposes, strict=True)}
        raise RuntimeError(f"the ranks are out of step:\n{summary(places, ranks, 0)}\n{CAUSES}")
    return rows.amax(0)[1 : 1 + count].to(values.device)
