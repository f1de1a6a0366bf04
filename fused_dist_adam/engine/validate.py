"""What happens when parameters join an optimizer: they are validated, compared across ranks, and made equal."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import torch_private
from ..comm import mesh
from ..comm.topology import Topology
from ..errors import warn_caller
from ..options import Options
from ..rules import rule_of
from ..state.param_info import ParamInfo, check_disjoint
from . import presharded

_BROADCAST_BYTES = 8 * 2**20


def new_infos(
    groups: Sequence[Mapping[str, Any]], first_group: int, existing: Sequence[ParamInfo], options: Options
) -> list[ParamInfo]:
    """Validate the groups from `first_group` on, and return the facts of each of their parameters."""
    infos: list[ParamInfo] = []
    seen = {id(info.param) for info in existing}
    for index, group in enumerate(groups[first_group:], first_group):
        rule_of(group).validate(group, options)
        for param, name in zip(group["params"], group.get("param_names") or itertools.repeat(None), strict=False):
            infos.append(ParamInfo(len(existing) + len(infos), index, name, param, options, rule_of(group)))
            if id(param) in seen:
                raise ValueError(f"{infos[-1].label} was passed twice, and would be updated twice; pass it once")
            seen.add(id(param))
    check_disjoint([*existing, *infos])
    presharded.check_not_gathered(infos)
    return infos


def check_distributable(infos: Sequence[ParamInfo], device: torch.device, everyone: Topology) -> None:
    presharded.check_none_among(infos)
    peers = {rank for group in everyone.groups for rank in dist.get_process_group_ranks(group)}
    for info in infos:
        if info.device != device:
            raise ValueError(
                f"{info.label} is on {info.device} and the first parameter on {device}, but a rank shards over one "
                "device; build an optimizer for each"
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
    digests = everyone.gather_objects(_digest(facts))
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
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
    batches: list[list[ParamInfo]] = []
    size = 0
    for info in sorted((info for info in infos if info.numel), key=lambda info: str(info.dtype)):
        size += info.data.nbytes
        if not batches or size > _BROADCAST_BYTES or batches[-1][0].dtype != info.dtype:
            batches.append([])
            size = info.data.nbytes
        batches[-1].append(info)
    for batch in batches:
        flats = [info.flatten(info.data.detach()) for info in batch]
        joined = torch.cat(flats) if len(flats) > 1 else flats[0]
        everyone.broadcast(joined.view(torch.uint8), "the first rank's weights")
        for info, flat in zip(batch, joined.split([info.numel for info in batch]), strict=True):
            info.data.data.copy_(info.unflatten(flat))


def warn_of_aliases(infos: Sequence[ParamInfo]) -> None:
    for info in infos:
        data = info.data
        is_alone = info.numel and not info.is_dtensor and data.untyped_storage().nbytes() == data.nbytes
        if info.param.requires_grad and is_alone and torch_private.storage_users(data.untyped_storage()) > 1:
            warn_caller(
                f"another tensor shares the memory of {info.label}, such as one from an earlier model.state_dict(). "
                "The parameter now moves into a bucket, so that tensor keeps the old values and their memory. Delete "
                "it, or take it after building the optimizer"
            )
            return


def can_carry(everyone: Topology, device: torch.device) -> bool:
    return all(torch_private.backend_for(group, device) is not None for group in everyone.groups)


def _text(value: object) -> str:
    if isinstance(value, list | tuple):
        return str([_text(item) for item in value])
    return str(float(value) if isinstance(value, Tensor | int | float) else value)


def _digest(facts: Mapping[str, str]) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()
