"""A real process group that holds only this rank, for frameworks that do not take `None` for one as we do."""

from __future__ import annotations

import weakref

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .topology import Topology

_by_world: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()


def group_of_one(wanted: bool) -> ProcessGroup | None:
    """Every rank of the job calls this. The groups are created once, when the first rank wants its own."""
    world = dist.group.WORLD
    assert world is not None
    if any(Topology(world, None, world).gather_objects(wanted)) and world not in _by_world:
        _by_world[world] = dist.new_subgroups(1)[0]
    return _by_world.get(world)
