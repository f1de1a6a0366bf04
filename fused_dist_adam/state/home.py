"""The ranks that hold the same values of a parameter.

Note [Slices]
-------------
Most parameters are the same on all of an optimizer's ranks. An expert is the same on only some of them, and the others
hold other experts at its position in `param_groups`. Those tensors count as *slices* of one parameter. They share a
row, and lie in buckets that have the same number on all ranks, so a round treats them like any other. Only the group
that carries their messages differs. A slice's gradient is summed over its own ranks and divided by the number of all
ranks, since each rank's loss has reached it. Its norm is that of all slices together.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..comm.hosts import Hosts
from ..comm.topology import Topology
from ..comm.transport import Transport


@dataclass(frozen=True, eq=False)
class Home:
    topology: Topology
    transport: Transport  # within its shard group
    index: int = 0  # of this rank's slice, in the order of the slices' lowest ranks
    count: int = 1  # of slices
    hosts: Hosts | None = None  # if there are several slices
    is_reduced: bool = True  # false for a parameter that DDP is told to ignore, which keeps an ordinary `.grad`
