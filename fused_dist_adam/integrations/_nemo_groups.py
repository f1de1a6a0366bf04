"""Shard groups as NeMo's scripts choose them: by size or by node, among the data-parallel ranks."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._platform.group_options import inherited_options
from .._platform.torch_private import group_timeout
from ..comm.group_of_one import group_of_one
from ..comm.groups import GroupArguments, new_shard_groups
from ..comm.topology import Topology

# Without model parallelism, groups are cut from a copy of the default group, which the model's collectives stay off.
_world_copies: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()
# By the group that was cut: the sizes that a script has asked for, and no optimizer since.
_unused_sizes: weakref.WeakKeyDictionary[ProcessGroup, set[int]] = weakref.WeakKeyDictionary()
_returned: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def create_distributed_pgs(*, distributed_size: int) -> dict[str, Any]:
    """Cut the data-parallel ranks into shard groups. Every rank of the job calls this, after Megatron's set-up if any.

    Args:
        distributed_size: How many consecutive data-parallel ranks share one copy of the optimizer's state.

    Returns:
        This rank's `distributed_process_group` and `redundant_process_group`, and its place among the data-parallel
        ranks: `rank` of `world_size`, which is `device_id` of `devices` in shard group `node_id` of `nodes`.
    """
    whole = _data_parallel_group("create_distributed_pgs")
    with GroupArguments().participants().raising_together():
        if type(distributed_size) is not int or distributed_size < 1:
            raise ValueError(f"distributed_size={distributed_size!r} must be a positive integer")
    shard, replica = new_shard_groups(whole, distributed_size)
    alone = group_of_one(shard is None or replica is None)
    shard, replica = shard or alone, replica or alone
    assert shard is not None and replica is not None
    _returned.update((shard, replica))
    _unused_sizes.setdefault(whole, set()).add(distributed_size)
    return {
        "world_size": whole.size(),
        "rank": whole.rank(),
        "devices": shard.size(),
        "nodes": replica.size(),
        "node_id": replica.rank(),
        "device_id": shard.rank(),
        "distributed_process_group": shard,
        "redundant_process_group": replica,
    }


def create_distribute_within_nodes_pgs() -> dict[str, Any]:
    """`create_distributed_pgs` with one shard group for the data-parallel ranks of each node."""
    whole = _data_parallel_group("create_distribute_within_nodes_pgs")
    nodes = Topology(whole, None, whole).gather_objects(this_node())
    with GroupArguments().participants().raising_together():
        size = ranks_per_node(nodes, "create_distribute_within_nodes_pgs()", "call create_distributed_pgs")
    return create_distributed_pgs(distributed_size=size)


def take_prepared_group(size: object, ranks: Topology) -> ProcessGroup | None:
    """The copy of the default group that a script has cut to `size` for the next optimizer, if any. It is collective.

    Scripts create the groups early to choose which communicator comes first, so the optimizer must use those very ones.
    """
    whole = _world_copies.get(dist.group.WORLD) if dist.is_initialized() and dist.group.WORLD else None
    if whole is None:
        return None
    sizes = _unused_sizes.get(whole, set())
    if not all(ranks.gather_objects(type(size) is int and size in sizes)):
        return None
    sizes.discard(size)
    return whole


def are_ours(given: GroupArguments) -> bool:
    """Whether the shard and replica groups came from `create_distributed_pgs`."""
    return given.distributed_process_group in _returned and given.redundant_process_group in _returned


def check_data_parallel(given: GroupArguments, megatron: Any) -> None:
    """Groups that were cut before Megatron's set-up join ranks that hold different parts of the model."""
    ranks = dist.get_process_group_ranks(megatron.get_data_parallel_group(with_context_parallel=True))
    shard, replica = map(dist.get_process_group_ranks, (given.distributed_process_group, given.redundant_process_group))
    if len(shard) * len(replica) != len(ranks) or not {*shard, *replica} <= set(ranks):
        raise ValueError(
            f"the groups {shard} and {replica} were not cut from Megatron's data-parallel ranks {ranks}; call "
            "create_distributed_pgs after initialize_model_parallel"
        )


def parallel_state() -> Any:
    """Megatron's parallel state, if it is initialized."""
    module = sys.modules.get("megatron.core.parallel_state")  # slow to import, and loaded if it is in use
    return module if module is not None and module.is_initialized() else None


def model_parallel_state() -> Any:
    """Megatron's parallel state, if its data-parallel group is smaller than the job."""
    state = parallel_state()
    return state if state is not None and state.get_model_parallel_group().size() > 1 else None


def this_node() -> tuple[object, ...]:
    """This rank's host. Launchers that share one, as containers on its network do, count as a node each."""
    per_launcher = os.environ.get("LOCAL_WORLD_SIZE", "")
    launcher = None
    if dist.is_initialized() and per_launcher.isdigit() and int(per_launcher):
        launcher = dist.get_rank() // int(per_launcher)
    return socket.gethostname(), os.environ.get("GROUP_RANK"), launcher


def ranks_per_node(nodes: Sequence[object], asker: str, fix: str) -> int:
    """`nodes` holds `this_node()` of each data-parallel rank. `asker` and `fix` are for the error."""
    counts = [len(list(run)) for _, run in itertools.groupby(nodes)]
    if len(set(counts)) > 1 or len(counts) > len(set(nodes)):
        raise ValueError(
            f"{asker} needs equally many consecutive data-parallel ranks on each node, but they come in runs of "
            f"{counts} on {len(set(nodes))} nodes; {fix} instead"
        )
    return counts[0]


def _data_parallel_group(caller: str) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError(f"{caller} needs the ranks; call torch.distributed.init_process_group first")
    if (megatron := model_parallel_state()) is not None:
        group: ProcessGroup = megatron.get_data_parallel_group(with_context_parallel=True)
        return group
    world = dist.group.WORLD
    assert world is not None
    if world not in _world_copies:
        _world_copies[world] = dist.new_group(timeout=group_timeout(world), pg_options=inherited_options(world))
    return _world_copies[world]
