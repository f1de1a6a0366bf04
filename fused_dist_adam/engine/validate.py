"""What happens to new parameters, and to those of `also_reduce`: they are validated, compared, and made equal."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import fsdp, subclasses, torch_private
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology
from ..options import Options
from ..rules import rule_of
from ..runtime.whole import describe_companions
from ..state.param_info import ParamInfo, check_disjoint

_BROADCAST_BYTES = 8 * 2**20


def new_infos(
    groups: Sequence[Mapping[str, Any]], first_group: int, existing: Sequence[ParamInfo], options: Options
) -> list[ParamInfo]:
    """Validate the groups from `first_group` on, and return the facts of each of their parameters."""
    infos: list[ParamInfo] = []
    seen, gathered = {id(info.param) for info in existing}, fsdp.gathered_ids()
    for index, group in enumerate(groups[first_group:], first_group):
        rule_of(group).validate(group, options)
        for param, name in zip(group["params"], group.get("param_names") or itertools.repeat(None), strict=False):
            infos.append(ParamInfo(len(existing) + len(infos), index, name, param, options, rule_of(group)))
            if id(param) in seen:
                raise ValueError(f"{infos[-1].label} was passed twice, and would be updated twice; pass it once")
            if id(param) in gathered:  # torch's optimizers accept such a copy, and then train nothing
                raise ValueError(
                    f"{infos[-1].label} is the whole copy that FSDP2 keeps after a forward, and not the sharded "
                    "parameter that gets the gradient. Build the optimizer before the first forward, or call "
                    "model.reshard() first"
                )
            rule_of(group).check_parameter(infos[-1], group)
            seen.add(id(param))
    check_disjoint([*existing, *infos])
    return infos


def check_distributable(infos: Sequence[ParamInfo], everyone: Topology) -> None:
    sharded = fsdp.sharded_ids()
    peers = {rank for group in everyone.groups for rank in dist.get_process_group_ranks(group)}
    for info in infos:
        if id(info.param) in sharded:  # it would move into a bucket, where FSDP2 would not see the updates
            raise ValueError(
                f"fully_shard has sharded {info.label}, but this optimizer shards its parameters itself. Build a new "
                "one, and pass that parameter to its constructor"
            )
        if info.device != everyone.device:
            raise ValueError(
                f"{info.label} is on {info.device} and the first parameter on {everyone.device}, but a rank shards "
                "over one device; build an optimizer for each"
            )
        if info.is_dtensor:
            mesh.check_placements(info.param, info.label, peers)


def check_ranks_agree(
    everyone: Topology, options: Options, groups: Sequence[Mapping[str, Any]], infos: Sequence[ParamInfo]
) -> None:
    facts = {f"option {name}": repr(value) for name, value in dataclasses.asdict(options).items()}
    facts["number of parameters"] = str(len(infos))
    for at, group in enumerate(groups):
        facts |= {f"{name} of group {at}": _text(group[name]) for name in rule_of(group).hyperparameters}
    facts |= {f"parameter {info.row}": info.describe() for info in infos}
    digests = everyone.gather_objects(digest(facts))
    other = next((rank for rank, theirs in enumerate(digests) if theirs != digests[0]), None)
    if other is None:
        return
    both = everyone.gather_objects(facts if everyone.rank in (0, other) else {})
    key = next(key for key in both[0] | both[other] if both[0].get(key) != both[other].get(key))
    name = next((f" ({info.name})" for info in infos if info.name and key == f"parameter {info.row}"), "")
    raise ValueError(
        f"the data-parallel ranks differ in {key}{name}: the first has {both[0].get(key)}, and rank {other} of the "
        f"group has {both[other].get(key)}. Build the same model and optimizer on all of them. If ranks hold different "
        "parts of a model, pass the data-parallel group as process_group"
    )


@torch.no_grad()
def broadcast_weights(everyone: Topology, infos: Sequence[ParamInfo]) -> None:
    """Give every rank the first rank's weights. Small ones travel together."""
    batches: list[list[Tensor]] = []
    size = 0
    parts = (part.data for info in infos for part in subclasses.stored_parts(info.data) if part.numel())
    for part in sorted(parts, key=lambda part: str(part.dtype)):
        size += part.nbytes
        if not batches or size > _BROADCAST_BYTES or batches[-1][0].dtype != part.dtype:
            batches.append([])
            size = part.nbytes
        batches[-1].append(part)
    for batch in batches:
        # Always a copy: the backend holds it for a moment, which would keep a weight from moving into its bucket.
        joined = torch.cat([part.flatten() for part in batch])
        everyone.broadcast(joined.view(torch.uint8), "the first rank's weights")
        for part, flat in zip(batch, joined.split([part.numel() for part in batch]), strict=True):
            part.copy_(flat.view(part.shape))


def can_carry(everyone: Topology, device: torch.device) -> bool:
    return all(torch_private.backend_for(group, device) is not None for group in everyone.groups)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return str([_text(item) for item in value])
    return str(float(value) if isinstance(value, Tensor | int | float) else value)


def digest(facts: object) -> str:
    """A short stand-in for plain values, which ranks compare instead of sending them all."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def listed_companions(
    given: Iterable[Tensor | tuple[str, Tensor]], own: Iterable[Tensor], grad_mode: str, averages: bool
) -> list[Tensor]:
    """The parameters of `also_reduce`. Like an optimizer's own, they may come with names."""
    if isinstance(given, Tensor | set | frozenset | dict | str) or not isinstance(given, Iterable):
        raise TypeError(
            f"also_reduce takes another optimizer's parameters in one order on all ranks, not a "
            f"{type(given).__name__}; pass a list"
        )
    params = [item[1] if isinstance(item, tuple) and len(item) == 2 else item for item in given]
    ours = set(map(id, own))
    for index, param in enumerate(params):
        if not isinstance(param, Tensor) or not param.is_leaf:
            raise TypeError(f"also_reduce[{index}] is a {type(param).__name__} that is no parameter; list parameters")
        if id(param) in ours:
            raise ValueError(
                f"also_reduce[{index}] is one of this optimizer's own parameters; list only those of the other one"
            )
    if params and (sharded := fsdp.sharded_ids() | fsdp.gathered_ids()) and not sharded.isdisjoint(map(id, params)):
        raise ValueError(
            "also_reduce lists a parameter that fully_shard has sharded, and FSDP2 already averages its gradient; "
            "leave it out"
        )
    if params and grad_mode == "external":
        raise ValueError(
            'also_reduce has this optimizer reduce gradients, which grad_mode="external" forbids; drop one'
        )
    if params and not averages:
        raise ValueError("also_reduce averages gradients, but average_grad_sync=False asks for sums; drop one")
    return list({id(param): param for param in params}.values())


def check_companions(topology: Topology, params: Sequence[Tensor]) -> None:
    """It is collective, also on a rank that has listed nothing."""
    try:
        infos = describe_companions(params)
        check_distributable(infos, topology)
        facts, error = [(info.shape, info.dtype, info.order) for info in infos], ""
    except ValueError as found:
        facts, error = [], str(found)
    reports = topology.gather_objects((digest(facts), len(facts), error))
    for rank, (_, _, message) in enumerate(reports):
        if message:
            raise ValueError(f"in also_reduce, on rank {rank} of the group: {message}")
    for rank, (theirs, count, _) in enumerate(reports):
        if theirs != reports[0][0]:
            raise ValueError(
                f"the data-parallel ranks differ in also_reduce: the first lists {reports[0][1]} parameters, and rank "
                f"{rank} of the group {count}, or they differ in shape or dtype. List the same ones in the same order"
            )


def check_is_alone(arguments: GroupArguments) -> None:
    """Refuse `also_reduce` in a job of several ranks. It is called for an optimizer that reduces nothing."""
    if arguments.participants().is_distributed:
        raise RuntimeError(
            "also_reduce cannot work, since this optimizer reduces no gradients itself, as under fully_shard. Drop it, "
            "and have those parameters reduced as the others are"
        )
