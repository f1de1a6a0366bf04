"""Where this rank's part of a DTensor parameter lies in the whole tensor, which is what a checkpoint holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform import torch_private
from ..comm import mesh
from ..comm.topology import Topology
from ..storage.param_info import Slot


def split_groups(slots: Sequence[Slot]) -> list[ProcessGroup]:
    return list(dict.fromkeys(group for slot in slots if slot.is_dtensor for group in mesh.split_groups(slot.param)))


def on_any_rank(flag: bool, slots: Sequence[Slot]) -> bool:
    for group in split_groups(slots):
        flag = any(Topology(group, None, group).gather_objects(flag))
    return flag


def origin(slot: Slot) -> tuple[int, ...]:
    if not slot.is_dtensor:
        return (0,) * len(slot.shape)
    found = torch_private.local_origin(slot.param)
    if found is None:
        raise ValueError(
            f"{slot.label} is a DTensor whose local part is not one box of the whole, so a checkpoint cannot place it; "
            "use only Shard and Replicate placements"
        )
    return found


def local_part(slot: Slot, whole: Tensor) -> Tensor:
    if torch_private.is_dtensor(whole):
        return torch_private.local_tensor(whole)
    return whole[tuple(slice(start, start + size) for start, size in zip(origin(slot), slot.shape, strict=True))]


def joined(slot: Slot, local: Tensor) -> Tensor:
    """Return the whole tensor, on the CPU. It is collective over the parameter's mesh."""
    if not slot.is_dtensor or not mesh.split_groups(slot.param):
        return local
    spread: Any = mesh.like_parameter(slot.param, local.to(slot.device).contiguous())
    return spread.full_tensor().to("cpu", copy=True)


def silent_rows(slots: Sequence[Slot], topology: Topology) -> set[int]:
    """The parameters that this rank leaves to another tensor-parallel rank to write.

    `torch.distributed.checkpoint` drops copies that are cut alike. After an uneven split, ranks have different layouts.
    """
    params: list[Any] = [slot.param for slot in slots if slot.is_dtensor]
    uneven = {
        param.device_mesh.get_group(axis)
        for param in params
        for axis, placement in enumerate(param.placements)
        if placement.is_shard() and param.shape[placement.dim] % param.device_mesh.size(axis)
    }
    followers = [set(dist.get_process_group_ranks(group)) for group in uneven if group.rank()]

    def is_silent(slot: Slot) -> bool:
        own = mesh.split_groups(slot.param) if slot.is_dtensor else []
        return any(ranks not in [set(dist.get_process_group_ranks(group)) for group in own] for ranks in followers)

    return {slot.row for slot in slots if is_silent(slot)} if topology.shards > 1 else set()
