"""From the constructor's group arguments to a `Topology`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._platform import torch_private
from .._platform.group_options import inherited_options
from .mesh import data_parallel_groups
from .topology import Topology

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Pair = tuple[ProcessGroup | None, ProcessGroup | None]
_Group = TypeVar("_Group")


@dataclass
class Loan(Generic[_Group]):
    """A process group that one optimizer at a time has to itself.

    When a rank skips a branch, it launches a bucket at another point of backward than its peers. On a group shared with
    SyncBatchNorm or a second optimizer, the ranks' collectives would then pair up wrongly.
    """

    group: _Group
    user: Callable[[], object | None] = lambda: None


_world_copies: weakref.WeakKeyDictionary[ProcessGroup, list[Loan[ProcessGroup]]] = weakref.WeakKeyDictionary()
_subgroups: weakref.WeakKeyDictionary[ProcessGroup, dict[int, _Pair]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class GroupArguments:
    process_group: ProcessGroup | None = None
    distributed_process_group: ProcessGroup | None = None
    redundant_process_group: ProcessGroup | None = None
    device_mesh: DeviceMesh | None = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def participants(self, even_alone: bool = False) -> Topology:
        """The ranks that build this optimizer together. It creates no group and does not communicate."""
        if self.device_mesh is not None:
            if len(self.given) > 1:
                raise ValueError(f"device_mesh already names the groups; drop {self.given[0]}")
            return Topology(*data_parallel_groups(self.device_mesh))
        for name in self.given:
            if not isinstance(getattr(self, name), ProcessGroup):
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is not a process group that this rank belongs to; "
                    "build the optimizer only on the members of its groups"
                )
        shard, replica = self.distributed_process_group, self.redundant_process_group
        if self.process_group is None and shard is not None and replica is not None:
            return Topology(_unless_alone(shard), _unless_alone(replica))
        whole = self.process_group or (dist.group.WORLD if dist.is_available() else None)
        whole = whole if even_alone else _unless_alone(whole)
        return Topology(whole, None, whole)

    def resolve(self, everyone: Topology, size: int | None, user: object, replaced: Sequence[object]) -> Topology:
        """Cut `everyone` into shards and replicas, for `user`, who takes over from `replaced`. It is collective."""
        if set(self.given) - {"process_group"}:
            return self._ready_made(everyone, size)
        whole = everyone.whole_group
        size = _checked_size(size, everyone.size)
        if whole is None:
            return everyone
        if self.process_group is None:
            whole = _copy_of_world(everyone, whole, user, replaced)
        if size in (1, whole.size()):
            return Topology(whole, None, whole) if size == whole.size() else Topology(None, whole, whole)
        if size not in _subgroups.get(whole, {}):
            if whole.size() != dist.get_world_size():
                raise ValueError(
                    f"distributed_size={size} needs new groups inside process_group, and torch creates groups only "
                    "when all ranks of the job ask. Call fused_dist_adam.new_shard_groups(process_group, "
                    f"{size}) on every rank first"
                )
            _create_subgroups(whole, size, [(tuple(dist.get_process_group_ranks(whole)), size)])
        return Topology(*_subgroups[whole][size], whole)

    def _ready_made(self, everyone: Topology, size: int | None) -> Topology:
        topology = everyone
        if everyone.whole_group is not None:
            shard, replica = self.distributed_process_group, self.redundant_process_group
            topology = Topology(_unless_alone(shard), _unless_alone(replica), everyone.whole_group)
        elif not everyone.is_distributed and any(map(_unless_alone, self._halves)):
            raise ValueError("process_group has one rank, so it cannot hold the shard and replica groups; drop it")
        _check_grid(everyone, topology)
        if size not in (None, topology.shards):
            raise ValueError(
                f"distributed_size={size} contradicts the shard group of {topology.shards} ranks that was passed; "
                "drop distributed_size"
            )
        return topology

    @property
    def _halves(self) -> _Pair:
        return self.distributed_process_group, self.redundant_process_group


def new_shard_groups(process_group: ProcessGroup | None, distributed_size: int | None) -> _Pair:
    """Create the shard and replica groups inside data-parallel groups that do not span the job.

    Every rank of the job calls this, each with its own data-parallel group, or with `None` if it has none. An optimizer
    that gets the same two arguments then finds the groups. Returns this rank's shard group and replica group, with
    `None` for a group of one rank.
    """
    world = Topology(dist.group.WORLD, None, dist.group.WORLD)
    member = isinstance(process_group, ProcessGroup)
    request = None
    with world.raising_together():
        if member:
            ranks = tuple(dist.get_process_group_ranks(process_group))
            request = ranks, _checked_size(distributed_size, len(ranks))
    known = request is None or (process_group is not None and request[1] in _subgroups.get(process_group, {}))
    answers = world.gather_objects((request, known))
    sizes: dict[tuple[int, ...], int] = {}
    for other, _ in answers:
        if other is not None and sizes.setdefault(*other) != other[1]:
            raise ValueError(f"ranks {list(other[0])} passed different values of distributed_size; pass the same")
    missing = {other for other, found in answers if other is not None and not found and 1 < other[1] < len(other[0])}
    _create_subgroups(process_group if member else None, request[1] if request else 0, sorted(missing))
    if request is None or process_group is None:
        return None, None
    if request[1] == len(request[0]):
        return _unless_alone(process_group), None
    return (None, process_group) if request[1] == 1 else _subgroups[process_group][request[1]]


def _checked_size(size: int | None, ranks: int) -> int:
    if size is not None and (not isinstance(size, int) or size < 1 or ranks % size):
        divisors = [divisor for divisor in range(1, ranks + 1) if ranks % divisor == 0]
        hint = "" if ranks > 1 else ", or call torch.distributed.init_process_group before building the optimizer"
        raise ValueError(
            f"distributed_size={size} does not divide the {ranks} data-parallel ranks; use one of {divisors}{hint}"
        )
    return size or ranks


def _create_subgroups(mine: ProcessGroup | None, my_size: int, requests: Sequence[tuple[tuple[int, ...], int]]) -> None:
    """Create the groups of all `requests`, which every rank of the job passes alike, and keep this rank's."""
    for ranks, size in requests:
        rows = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        columns = [ranks[start::size] for start in range(size)]
        made = [(members, new_group_like(members, mine)) for members in rows + columns]
        if mine is not None and (ranks, size) == (tuple(dist.get_process_group_ranks(mine)), my_size):
            shard, replica = (group for members, group in made if dist.get_rank() in members)
            _subgroups.setdefault(mine, {})[size] = shard, replica


def new_group_like(ranks: Sequence[int], like: ProcessGroup | None) -> Any:
    if like is None:
        return dist.new_group(list(ranks))
    backend = dist.get_backend(like)
    inherits = backend == dist.get_backend()
    timeout = torch_private.group_timeout(like)
    return dist.new_group(list(ranks), timeout, None if inherits else backend, inherited_options(like))


def lend(
    loans: list[Loan[_Group]],
    create: Callable[[], _Group],
    everyone: Topology,
    user: object,
    replaced: Sequence[object] = (),
) -> _Group:
    """Give `user` a group that no rank's live optimizer uses, other than those that it replaces. It is collective."""
    leaving = {id(other) for other in (None, user, *replaced)}
    free = {index for index, loan in enumerate(loans) if id(loan.user()) in leaving}
    index = min(set.intersection(*everyone.gather_objects(free)), default=len(loans))  # ranks collect garbage apart
    if index == len(loans):
        loans.append(Loan(create()))
    loans[index].user = weakref.ref(user)
    return loans[index].group


def _copy_of_world(everyone: Topology, world: ProcessGroup, user: object, replaced: Sequence[object]) -> ProcessGroup:
    copies = _world_copies.setdefault(world, [])
    return lend(copies, lambda: new_group_like(range(world.size()), world), everyone, user, replaced)


def _check_grid(everyone: Topology, topology: Topology) -> None:
    """Each rank must meet every other through its replica group and then their shard groups, exactly once."""
    me = dist.get_rank() if everyone.is_distributed else 0
    shard_ranks, replica_ranks = (
        [me] if group is None else dist.get_process_group_ranks(group)
        for group in (topology.shard_group, topology.replica_group)
    )
    # Each rank checks its own two groups, from a few numbers about every other. A shard group goes by its first rank.
    places = dict(everyone.gather_objects((me, (shard_ranks[0], len(shard_ranks), shard_ranks.index(me)))))
    theirs = [places[peer] for peer in replica_ranks if peer in places]
    fits = (
        all(peer in places for peer in shard_ranks)
        and len({first for first, _, _ in theirs}) == len(replica_ranks)
        and all(place[1:] == places[me][1:] for place in theirs)
        and len(shard_ranks) * len(replica_ranks) == len(places)
    )
    for misfit in filter(None, everyone.gather_objects(None if fits else (me, shard_ranks, replica_ranks))):
        raise ValueError(
            f"rank {misfit[0]}'s distributed_process_group {misfit[1]} and redundant_process_group {misfit[2]} do not "
            f"form a grid over the data-parallel ranks {sorted(places)}. The redundant group must join the ranks at "
            "the same position of every distributed group. Pass both, or just distributed_size; if the data-parallel "
            "group is smaller than the job, pass it as process_group"
        )


def _unless_alone(group: ProcessGroup | None) -> ProcessGroup | None:
    return group if group is not None and group.size() > 1 else None
