"""Where this rank's part of a DTensor parameter lies in the whole tensor, which is what a checkpoint holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform import torch_private
from ..comm import mesh
from ..state.param_info import ParamInfo


def split_groups(infos: Sequence[ParamInfo]) -> list[ProcessGroup]:
    return list(dict.fromkeys(group for info in infos if info.is_dtensor for group in mesh.split_groups(info.param)))


def origin(info: ParamInfo) -> tuple[int, ...]:
    if not info.is_dtensor:
        return (0,) * len(info.shape)
    found = mesh.origin(info.param)
    if found is None:
        raise ValueError(
            f"{info.label} is a DTensor whose local part is not one box of the whole, so a checkpoint cannot place it; "
            "use only Shard and Replicate placements"
        )
    return found


def local_part(info: ParamInfo, whole: Tensor) -> Tensor:
    if torch_private.is_dtensor(whole):
        return torch_private.local_tensor(whole)
    return whole[tuple(slice(start, start + size) for start, size in zip(origin(info), info.shape, strict=True))]


def joined(info: ParamInfo, local: Tensor) -> Tensor:
    """Return the whole tensor, on the CPU. It is collective over the parameter's mesh."""
    if not info.is_dtensor or not mesh.split_groups(info.param):
        return local
    spread: Any = mesh.like_parameter(info.param, local.to(info.device).contiguous())
    return spread.full_tensor().to("cpu", copy=True)


def silent_rows(infos: Sequence[ParamInfo], ranks: Collection[int]) -> set[int]:
    """The parameters that this rank leaves to another tensor-parallel rank to write.

    `torch.distributed.checkpoint` drops copies that are cut alike. After an uneven split, ranks have different layouts.
    """
    params: list[Any] = [info.param for info in infos if info.is_dtensor]
    uneven = {
        param.device_mesh.get_group(axis)
        for param in params
        for axis, placement in enumerate(param.placements)
        if placement.is_shard() and param.shape[placement.dim] % param.device_mesh.size(axis)
    }
    followers = [set(dist.get_process_group_ranks(group)) for group in uneven if group.rank()]
    followers = [others for others in followers if not others <= set(ranks)]  # those hold slices, not copies

    def is_silent(info: ParamInfo) -> bool:
        own = mesh.split_groups(info.param) if info.is_dtensor else []
        return any(each not in [set(dist.get_process_group_ranks(group)) for group in own] for each in followers)

    return {info.row for info in infos if is_silent(info)}
