"""What the axes of a device mesh, and the placements of a DTensor parameter, mean to the optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform import fsdp, torch_private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SHARD_AXES = ("shard", "dp_shard", "dp", "data")
_REPLICA_AXES = ("replicate", "dp_replicate", "replica")


def data_parallel_groups(mesh: DeviceMesh) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """Return the shard group and the replica group. Names decide, so the order of the axes does not matter."""
    if not hasattr(mesh, "mesh_dim_names") or mesh.get_coordinate() is None:
        raise ValueError(f"device_mesh={mesh!r} is not a DeviceMesh that this rank belongs to")
    if mesh.mesh_dim_names is None:
        if mesh.ndim > 1:
            raise ValueError('the axes of device_mesh have no names; pass mesh_dim_names=("replicate", "shard")')
        return (mesh.get_group() if mesh.size() > 1 else None), None
    return _axis_group(mesh, _SHARD_AXES), _axis_group(mesh, _REPLICA_AXES)


def check_axes(mesh: DeviceMesh, params: Sequence[Tensor]) -> None:
    """Refuse an axis whose ranks would train apart: one that is neither data-parallel nor used by a DTensor."""
    meshes = {param.device_mesh for param in params if torch_private.is_dtensor(param)}  # type: ignore[attr-defined]
    used = [_ranks(other, axis) for other in meshes for axis in range(other.ndim)]
    for axis, name in enumerate(mesh.mesh_dim_names or ()):
        if name not in _SHARD_AXES + _REPLICA_AXES and mesh.size(axis) > 1 and _ranks(mesh, axis) not in used:
            raise ValueError(
                f"device_mesh has an axis {name!r} that is neither a shard axis {_SHARD_AXES}, a replica axis "
                f"{_REPLICA_AXES} nor an axis of any DTensor parameter. Rename it; or, if its ranks hold different "
                'parts of the model, pass only the data-parallel axes, such as mesh["dp"]'
            )


def check_placements(param: Any, name: str, data_parallel: set[int]) -> None:
    """Refuse a DTensor whose ranks include a data-parallel peer: the peer must hold the same elements."""
    for axis, placement in enumerate(param.placements):
        if placement.is_partial():
            raise ValueError(f"{name} is a DTensor with a Partial placement; redistribute it first")
        if not placement.is_replicate() and len(_ranks(param.device_mesh, axis) & data_parallel) > 1:
            raise ValueError(
                f"{name} is a DTensor that is already sharded over the data-parallel ranks, and not by fully_shard. "
                "Under tensor parallelism, pass the data-parallel axes as device_mesh or process_group"
            )


def split_groups(param: Any) -> list[ProcessGroup]:
    """The groups over which the elements of a DTensor are divided."""
    mesh = param.device_mesh
    axes = [axis for axis, placement in enumerate(param.placements) if not placement.is_replicate()]
    return [mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1]


def all_groups(params: Iterable[Any]) -> list[ProcessGroup]:
    """A collective over each of these in turn reaches all ranks that hold a part or a copy of these DTensors."""
    meshes = dict.fromkeys(param.device_mesh for param in params)
    return list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups() if group.size() > 1))


def spans(param: Any, group: ProcessGroup) -> bool:
    """Whether the mesh of a DTensor includes all ranks of `group`."""
    return set(dist.get_process_group_ranks(group)) <= set(param.device_mesh.mesh.flatten().tolist())


def origin(param: Any) -> tuple[int, ...] | None:
    """Where this rank's part of a DTensor starts in the whole tensor, if it is one box of it."""
    mesh, placements = param.device_mesh, param.placements
    if (found := torch_private.local_origin(param)) is not None:
        return found
    if any(placement.is_partial() for placement in placements):
        return None
    # FSDP2's axis comes first in the mesh, but makes the last cut: it divides what tensor parallelism has left.
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    starts, sizes = [0] * param.ndim, list(param.shape)
    for axis in sorted(axes, key=lambda axis: fsdp.split_factor(placements[axis])):
        dim = placements[axis].dim
        later_cuts = math.prod(mesh.size(other) for other in axes if other > axis and placements[other].dim == dim)
        if fsdp.split_factor(placements[axis]) not in (1, later_cuts):
            return None
        length = -(-sizes[dim] // mesh.size(axis))
        skipped = min(sizes[dim], length * mesh.get_local_rank(axis))
        starts[dim] += skipped
        sizes[dim] = min(length, sizes[dim] - skipped)
    return tuple(starts) if sizes == list(torch_private.local_tensor(param).shape) else None


def local_gradient(param: Any, grad: Any) -> Tensor:
    """Return the gradient of this rank's part of a DTensor. Sequence-parallel gradients arrive as partial sums."""
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    local = grad.to_local()
    return local.wait() if hasattr(local, "wait") else local


def like_parameter(param: Any, local: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())


def _axis_group(mesh: DeviceMesh, names: Sequence[str]) -> ProcessGroup | None:
    found = [name for axis, name in enumerate(mesh.mesh_dim_names or ()) if name in names and mesh.size(axis) > 1]
    if len(found) > 1:
        raise ValueError(f"the axes {found} of device_mesh have the same role; name one of them {_REPLICA_AXES[0]!r}")
    return mesh.get_group(found[0]) if found else None


def _ranks(mesh: DeviceMesh, axis: int) -> set[int]:
    return set(dist.get_process_group_ranks(mesh.get_group(axis)))
