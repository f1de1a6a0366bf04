"""From the constructor's group arguments to a `Topology`, with as few new process groups as possible.

Each NCCL group costs GPU memory, so all optimizers share the ones that are made here. They launch in one order.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from .._platform import process_groups
from . import collectives
from .mesh import data_parallel_groups
from .notes import follow, notes_on
from .topology import Topology

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Pair = tuple[ProcessGroup | None, ProcessGroup | None]
# Every rank of the job passes a value that JSON can hold, and gets those of all ranks, perhaps without repeats.
Ask = Callable[[Any], list[Any]]

# By the group that they were made from, and then by their role: a copy, a group of one, or a shard size and an axis.
_made: weakref.WeakKeyDictionary[ProcessGroup, dict[object, ProcessGroup]] = weakref.WeakKeyDictionary()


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

    def resolve(self, everyone: Topology, size: int | None) -> Topology:
        """Cut `everyone` into shards and replicas. It is collective."""
        if set(self.given) - {"process_group"}:
            return self._ready_made(everyone, size)
        whole = everyone.whole_group
        size = _checked_size(size, everyone.size)
        if whole is None:
            return everyone
        if self.process_group is None:
            whole = copy_of_world(everyone.gather_objects)
        if size in (1, whole.size()):
            return Topology(whole, None, whole) if size == whole.size() else Topology(None, whole, whole)
        if whole.size() == dist.get_world_size():
            return Topology(*cut(whole, size, everyone.gather_objects), whole)
        if None in (halves := _halves_of(whole, size)):
            raise ValueError(
                f"distributed_size={size} needs new groups inside process_group, and torch creates groups only "
                "when all ranks of the job ask. Call fused_dist_adam.new_shard_groups(process_group, "
                f"{size}) on every rank first"
            )
        return Topology(*halves, whole)

    def _ready_made(self, everyone: Topology, size: int | None) -> Topology:
        topology = everyone
        shard, replica = _unless_alone(self.distributed_process_group), _unless_alone(self.redundant_process_group)
        if everyone.whole_group is not None:
            topology = Topology(shard, replica, everyone.whole_group)
        elif not everyone.is_distributed and (shard or replica):
            raise ValueError("process_group has one rank, so it cannot hold the shard and replica groups; drop it")
        _check_grid(everyone, topology)
        if size not in (None, topology.shards):
            raise ValueError(
                f"distributed_size={size} contradicts the shard group of {topology.shards} ranks that was passed; "
                "drop distributed_size"
            )
        return topology


def new_shard_groups(process_group: ProcessGroup | None, distributed_size: int | None) -> _Pair:
    """Create the shard and replica groups inside data-parallel groups that do not span the job.

    Every rank of the job calls this, each with its own data-parallel group, or with `None` if it has none. An optimizer
    that gets the same two arguments then finds the groups. Returns this rank's shard group and replica group, with
    `None` for a group of one rank.
    """
    member = process_group if isinstance(process_group, ProcessGroup) else None
    return cut(member, distributed_size, _ask_by_collective)


def cut(whole: ProcessGroup | None, size: int | None, ask: Ask) -> _Pair:
    """As `new_shard_groups`."""
    request = None
    if whole is not None:
        size = whole.size() if size is None else size
        number = size if isinstance(size, int) else repr(size)  # all ranks check it below, and so raise together
        is_there = isinstance(size, int) and None not in _halves_of(whole, size)
        request = [sorted(dist.get_process_group_ranks(whole)), number, is_there]
    requests = [(tuple(ranks), _checked_size(n, len(ranks)), found) for ranks, n, found in filter(None, ask(request))]
    sizes: dict[tuple[int, ...], int] = {}
    for ranks, n, _ in requests:
        if sizes.setdefault(ranks, n) != n:
            raise ValueError(f"ranks {list(ranks)} passed different values of distributed_size; pass the same")
    if len(set().union(*sizes)) < sum(map(len, sizes)):
        raise ValueError(f"the ranks passed groups that overlap, {list(map(list, sizes))}; each passes its own or None")
    missing = sorted({(ranks, n) for ranks, n, found in requests if not found and 1 < n < len(ranks)})
    axes = {
        "replicas": [ranks[start::n] for ranks, n in missing for start in range(n)],
        "shards": [ranks[start : start + n] for ranks, n in missing for start in range(0, len(ranks), n)],
    }
    for axis, lines in axes.items():
        if lines:
            _make(lines, whole, (size, axis), ask)
    if whole is None or size is None:
        return None, None
    if size == whole.size():
        return _unless_alone(whole), None
    return (None, whole) if size == 1 else _halves_of(whole, size)


def copy_of_world(ask: Ask) -> ProcessGroup:
    """The group of optimizers that were given none. Every rank of the job calls this.

    When a rank skips a branch, it launches a bucket at another point of backward than its peers. On the world group
    itself, our collectives could then pair up with those of the model, such as SyncBatchNorm's.
    """
    world = _world()
    copy = _found(world, "copy")
    if copy is None or not _are_in_step([copy, *_made.get(copy, {}).values()], ask):
        _make([range(world.size())], world, "copy", ask)
    return _made[world]["copy"]


def group_of_one(wanted: bool, ask: Ask | None = None) -> ProcessGroup | None:
    """A real group of only this rank, for frameworks that do not take `None`. Every rank of the job calls this."""
    world, ask = _world(), ask or _ask_by_collective
    if any(ask(wanted and _found(world, "alone") is None)):
        _make([[rank] for rank in range(world.size())], world, "alone", ask)
    return _found(world, "alone")


def _make(lines: Sequence[Sequence[int]], parent: ProcessGroup | None, role: object, ask: Ask) -> None:
    """Make a group of the ranks of each line, and keep this rank's. Every rank of the job passes the same `lines`."""
    like, members = parent or _world(), [sorted(line) for line in lines]
    timeout = process_groups.timeout_of(like)
    # Each `new_group` may split the whole world's communicator, while `split_group` needs one split for all lines.
    splits = len(lines) > 1 and sum(map(len, lines)) == dist.get_world_size() and process_groups.splits_world_for(like)
    seeds = set(ask(process_groups.seed_of_split_names() if splits else None)) if len(lines) > 1 else {None}
    if splits and len(seeds) == 1:
        made = [dist.split_group(None, members, timeout, process_groups.inherited_options(like))]
    else:
        backend = None if dist.get_backend(like) == dist.get_backend() else dist.get_backend(like)
        made = [dist.new_group(ranks, timeout, backend, process_groups.inherited_options(like)) for ranks in members]
    for group in made:
        if isinstance(group, ProcessGroup):  # this rank is a member
            follow(group, like)
            _made.setdefault(like, {})[role] = group


def _found(parent: ProcessGroup, role: object) -> ProcessGroup | None:
    """What `_make` has kept, unless the script has destroyed it."""
    group = _made.get(parent, {}).get(role)
    return group if group is not None and group in process_groups.live_groups() else None


def _halves_of(whole: ProcessGroup, size: int) -> _Pair:
    return _found(whole, (size, "shards")), _found(whole, (size, "replicas"))


def _are_in_step(groups: Iterable[ProcessGroup], ask: Ask) -> bool:
    """After a failure, a group may have closed its connections, or hold a collective that only some ranks launched."""
    live = [(group, notes_on(group)) for group in groups if group in process_groups.live_groups()]
    mine = [[notes.name, -1 if notes.has_failed else collectives.count_on(group)] for group, notes in live]
    counts: dict[str, int] = {}
    return all(counts.setdefault(name, count) == count >= 0 for answer in ask(mine) for name, count in answer)


def _world() -> ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _ask_by_collective(value: Any) -> list[Any]:
    return Topology(whole_group=_world()).gather_objects(value)


def _checked_size(size: int | None, ranks: int) -> int:
    if size is not None and (not isinstance(size, int) or size < 1 or ranks % size):
        divisors = [divisor for divisor in range(1, ranks + 1) if ranks % divisor == 0]
        hint = "" if ranks > 1 else ", or call torch.distributed.init_process_group before building the optimizer"
        raise ValueError(
            f"distributed_size={size} does not divide the {ranks} data-parallel ranks; use one of {divisors}{hint}"
        )
    return size or ranks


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
