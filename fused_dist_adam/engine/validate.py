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
from ..options import Options, validate_hyperparameters
from ..storage.param_info import Slot, check_disjoint

_BROADCAST_BYTES = 8 * 2**20
_COMPARED = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay", "bias_correction")


def new_slots(
    groups: Sequence[Mapping[str, Any]], first_group: int, existing: Sequence[Slot], options: Options
) -> list[Slot]:
    """Validate the groups from `first_group` on, and return a slot for each of their parameters."""
    slots: list[Slot] = []
    seen = {id(slot.param) for slot in existing}
    for index, group in enumerate(groups[first_group:], first_group):
        validate_hyperparameters(group)
        for param, name in zip(group["params"], group.get("param_names") or itertools.repeat(None), strict=False):
            slots.append(Slot(len(existing) + len(slots), index, name, param, options))
            if id(param) in seen:
                raise ValueError(f"{slots[-1].label} was passed twice, and would be updated twice; pass it once")
            seen.add(id(param))
    check_disjoint([*existing, *slots])
    return slots


def check_distributable(slots: Sequence[Slot], device: torch.device, everyone: Topology) -> None:
    peers = {rank for group in everyone.groups for rank in dist.get_process_group_ranks(group)}
    for slot in slots:
        if slot.device != device:
            raise ValueError(
                f"{slot.label} is on {slot.device} and the first parameter on {device}, but a rank shards over one "
                "device; build an optimizer for each"
            )
        if slot.is_dtensor:
            mesh.check_placements(slot.param, slot.label, peers)


def check_ranks_agree(
    everyone: Topology, options: Options, groups: Sequence[Mapping[str, Any]], slots: Sequence[Slot]
) -> None:
    facts = {f"option {name}": repr(value) for name, value in dataclasses.asdict(options).items()}
    facts["number of parameters"] = str(len(slots))
    facts |= {f"{name} of group {at}": _text(group[name]) for at, group in enumerate(groups) for name in _COMPARED}
    facts |= {f"parameter {slot.row}": slot.describe() for slot in slots}
    digests = everyone.gather_objects(_digest(facts))
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    both = everyone.gather_objects(facts if everyone.rank in (0, other) else {})
    key = next(key for key in both[0] | both[other] if both[0].get(key) != both[other].get(key))
    name = next((f" ({slot.name})" for slot in slots if slot.name and key == f"parameter {slot.row}"), "")
    raise ValueError(
        f"the data-parallel ranks differ in {key}{name}: the first has {both[0].get(key)}, and rank {other} of the "
        f"group has {both[other].get(key)}. Build the same model and optimizer on all of them. If ranks hold different "
        "parts of a model, pass the data-parallel group as process_group"
    )


@torch.no_grad()
def broadcast_weights(everyone: Topology, slots: Sequence[Slot]) -> None:
    """Give every rank the first rank's weights. Small ones travel together."""
    batches: list[list[Slot]] = []
    size = 0
    for slot in sorted((slot for slot in slots if slot.numel), key=lambda slot: str(slot.dtype)):
        size += slot.data.nbytes
        if not batches or size > _BROADCAST_BYTES or batches[-1][0].dtype != slot.dtype:
            batches.append([])
            size = slot.data.nbytes
        batches[-1].append(slot)
    for batch in batches:
        flats = [slot.flatten(slot.data.detach()) for slot in batch]
        joined = torch.cat(flats) if len(flats) > 1 else flats[0]
        everyone.broadcast(joined.view(torch.uint8))
        for slot, flat in zip(batch, joined.split([slot.numel for slot in batch]), strict=True):
            slot.data.data.copy_(slot.unflatten(flat))


def warn_of_aliases(slots: Sequence[Slot]) -> None:
    for slot in slots:
        data = slot.data
        is_alone = slot.numel and not slot.is_dtensor and data.untyped_storage().nbytes() == data.nbytes
        if slot.param.requires_grad and is_alone and torch_private.storage_is_shared(data):
            warn_caller(
                f"another tensor shares the memory of {slot.label}, such as one from an earlier model.state_dict(). "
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
