"""Gives parameters the groups and transports of the ranks that hold them. See Note [Slices] in state/home.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from .._platform import process_groups
from ..comm.groups import GroupArguments, cut
from ..comm.hosts import Hosts
from ..comm.topology import Topology
from ..domain import Domain
from ..state.home import Home
from ..state.param_info import Names, ParamInfo
from .holders import Holders


def give_homes(domain: Domain, infos: Sequence[ParamInfo], holders: Sequence[Holders | None]) -> None:
    """It is collective, unless all `holders` are None."""
    for each in dict.fromkeys(holders):
        members = [info for info, theirs in zip(infos, holders, strict=True) if theirs == each]
        if each is not None and each not in domain.other_homes:
            domain.other_homes[each] = _new_home(domain, each, members[0].label)
        home = domain.home if each is None else domain.other_homes[each]
        shapes = [] if each is None else _shapes_of_slices(domain.topology, home, members)
        for index, info in enumerate(members):
            info.home, info.slice_shapes = home, [of_slice[index] for of_slice in shapes if home.count > 1]
        if home.count > 1:
            _name_slices(domain, home, members)


def _new_home(domain: Domain, holders: Holders, label: str) -> Home:
    everyone, topology = domain.topology, replace(holders.topology, device=domain.device)
    if topology.size == everyone.size and holders.distributed_size is None:
        return domain.home
    own, whole = topology.global_ranks(), topology.whole_group
    mine = own[0], whole and process_groups.name_of(whole)
    groups = dict(everyone.gather_objects((dist.get_rank(), mine)))
    with everyone.raising_together():
        if other := [rank for rank in own if groups[rank] != mine]:
            raise ValueError(
                f'the "process_group" of {label} has ranks {own}, but rank {other[0]} has named another group; all '
                "members of a group must name that same group"
            )
    if whole is not None or holders.distributed_size is not None:
        if everyone.size == dist.get_world_size():
            cut(whole, holders.distributed_size, everyone.gather_objects)
        cut_up = GroupArguments(whole).resolve(topology, holders.distributed_size)
        topology = replace(cut_up, device=domain.device)
    firsts = sorted({first for first, _ in groups.values()})
    hosts = Hosts(topology, f"{domain.name}{len(domain.other_homes):02x}") if len(firsts) > 1 else None
    transport = domain.open_transport(topology)
    return Home(topology, transport, firsts.index(own[0]), len(firsts), hosts, holders.is_reduced)


def _name_slices(domain: Domain, home: Home, infos: Sequence[ParamInfo]) -> None:
    """A checkpoint must know whether the slices share a key. See Note [Joined slices] in checkpoint/slices.py."""
    roots = domain.models.roots(info.param for info in infos)
    in_model = {id(param): name for root in roots for name, param in root.named_parameters()}
    own = [Names(info.name, in_model.get(id(info.param))) for info in infos]
    of_slices = dict(domain.topology.gather_objects((home.index, own)))
    for place, info in enumerate(infos):
        info.slice_names = [of_slices[index][place] for index in range(home.count)]


def _shapes_of_slices(everyone: Topology, home: Home, infos: Sequence[ParamInfo]) -> list[list[Any]]:
    """For each slice, those of all `infos`."""
    slices: dict[int, list[Any]] = {}
    for index, layouts in everyone.gather_objects((home.index, [(info.shape, info.strides) for info in infos])):
        for info, first, theirs in zip(infos, slices.setdefault(index, layouts), layouts, strict=True):
            if first != theirs:
                raise ValueError(
                    f"the ranks that are said to hold the same values of parameter {info.row} have it with shapes and "
                    f"strides {first} and {theirs}. Build the same part on all ranks of its process_group"
                )
    return [[shape for shape, _ in slices[index]] for index in range(home.count)]
