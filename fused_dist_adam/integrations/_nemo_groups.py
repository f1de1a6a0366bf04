"""Shard groups as NeMo's scripts choose them: by size or by node, among the data-parallel ranks.

Each optimizer gets groups of its own, so that it keeps its overlap. See Note [Taking turns].
"""

from __future__ import annotations

import itertools
import os
import socket
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from ..comm.group_of_one import group_of_one
from ..comm.groups import GroupArguments, Loan, lend, new_group_like, new_shard_groups
from ..comm.topology import Topology

# The first two go by the data-parallel group. For each size, the copy of it that a script has cut and nobody uses yet.
_prepared: weakref.WeakKeyDictionary[ProcessGroup, dict[int, ProcessGroup]] = weakref.WeakKeyDictionary()
# Megatron's own group (`None`, since an entry must not keep its key alive) and then copies of it.
_lent: weakref.WeakKeyDictionary[ProcessGroup, list[Loan[ProcessGroup | None]]] = weakref.WeakKeyDictionary()
# For each group that a script was given, a weak reference to the copy that it was cut from.
_returned: weakref.WeakKeyDictionary[ProcessGroup, Callable[[], object]] = weakref.WeakKeyDictionary()


def create_distributed_pgs(*, distributed_size: int) -> dict[str, Any]:
    """Cut the data-parallel ranks into shard groups. Every rank of the job calls this, after Megatron's set-up if any.

    Each call creates new groups, which are for one optimizer.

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
    copy = _copy_of(whole)
    shard, replica = new_shard_groups(copy, distributed_size)
    alone = group_of_one(shard is None or replica is None)
    shard, replica = shard or alone, replica or alone
    assert shard is not None and replica is not None
    _returned.update(dict.fromkeys((shard, replica), weakref.ref(copy)))
    _prepared.setdefault(whole, {})[distributed_size] = copy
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


def take_group(size: int | None, optimizer: object) -> ProcessGroup | None:
    """The `process_group` of an optimizer that was given none, cut to `size`. Every rank of the job calls this.

    Scripts create the groups early to choose which communicator comes first, so the optimizer must use those very ones.
    `None` leaves the choice to `DistributedFusedAdam`, which takes a copy of the default group.
    """
    if not dist.is_initialized():
        return None
    whole, everyone = _data_parallel_group("the optimizer"), GroupArguments().participants()
    prepared, wanted = _prepared.get(whole, {}), whole.size() if size is None else size
    if all(everyone.gather_objects(type(wanted) is int and wanted in prepared)):
        return prepared.pop(wanted)
    if model_parallel_state() is None:
        return None
    group = lend(_lent.setdefault(whole, [Loan(None)]), lambda: _copy_of(whole), everyone, optimizer) or whole
    new_shard_groups(group, size)
    return group


def mark_used(given: GroupArguments) -> None:
    """An optimizer was passed these groups, so `take_group` must not give them to the next one."""
    groups = given.distributed_process_group, given.redundant_process_group
    copies = [_returned[group]() for group in groups if group is not None and group in _returned and group.size() > 1]
    for whole, prepared in _prepared.items():
        _prepared[whole] = {size: copy for size, copy in prepared.items() if copy not in copies}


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


def _copy_of(whole: ProcessGroup) -> ProcessGroup:
    """A new group of the same ranks. Every rank of the job calls this with its own data-parallel group."""
    mine = tuple(dist.get_process_group_ranks(whole))
    copies: dict[tuple[int, ...], ProcessGroup] = {
        ranks: new_group_like(ranks, whole)
        for ranks in sorted(set(GroupArguments().participants().gather_objects(mine)))
    }
    return copies[mine]
