"""Shard groups as NeMo's scripts choose them: by size or by node, among the data-parallel ranks.

SHARP serves only the first NCCL communicator of a job, so these scripts create the groups early and run their first
collective on one of them. The two public functions therefore run no collective, and agree through the store.
"""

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

from ..comm.groups import GroupArguments, copy_of_world, cut, group_of_one, new_shard_groups
from ..comm.poll import ask_whole_job

_returned: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()  # by `create_distributed_pgs`


def create_distributed_pgs(*, distributed_size: int) -> dict[str, Any]:
    """Cut the data-parallel ranks into shard groups. Every rank of the job calls this, after Megatron's set-up if any.

    Calls with the same size return the same groups, which any number of optimizers may share.

    Args:
        distributed_size: How many consecutive data-parallel ranks share one copy of the optimizer's state.

    Returns:
        This rank's `distributed_process_group` and `redundant_process_group`, and its place among the data-parallel
        ranks: `rank` of `world_size`, which is `device_id` of `devices` in shard group `node_id` of `nodes`.
    """
    whole = _data_parallel_group("create_distributed_pgs")
    is_valid = type(distributed_size) is int and distributed_size > 0
    for invalid in filter(None, ask_whole_job(None if is_valid else repr(distributed_size))):
        raise ValueError(f"distributed_size={invalid} must be a positive integer")
    parent = copy_of_world(ask_whole_job) if whole is dist.group.WORLD else whole
    shard, replica = cut(parent, distributed_size, ask_whole_job)
    alone = group_of_one(shard is None or replica is None, ask_whole_job)
    shard, replica = shard or alone, replica or alone
    assert shard is not None and replica is not None
    _returned.update((shard, replica))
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
    first = dist.get_global_rank(whole, 0)  # names this rank's data-parallel group
    places = sorted(ask_whole_job([first, whole.rank(), this_node()]))
    sizes = {
        name: ranks_per_node(
            [tuple(node) for *_, node in members], "create_distribute_within_nodes_pgs()", "call create_distributed_pgs"
        )
        for name, members in itertools.groupby(places, lambda place: place[0])
    }
    return create_distributed_pgs(distributed_size=sizes[first])


def default_group(size: int | None) -> ProcessGroup | None:
    """The `process_group` of an optimizer that was given none, cut to `size`. Every rank of the job calls this.

    `None` leaves the choice to `DistributedFusedAdam`. Either way it finds the groups of `create_distributed_pgs`.
    """
    if not dist.is_initialized() or model_parallel_state() is None:
        return None
    whole = _data_parallel_group("the optimizer")
    new_shard_groups(whole, size)
    return whole


def are_ours(given: GroupArguments) -> bool:
    """Whether the shard and replica groups came from `create_distributed_pgs`."""
    return given.distributed_process_group in _returned and given.redundant_process_group in _returned


def check_data_parallel(given: GroupArguments, megatron: Any) -> None:
    """Groups that were cut before Megatron's latest set-up may miss ranks, or join different parts of the model."""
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
    assert dist.group.WORLD is not None
    return dist.group.WORLD
