"""What the axes of a device mesh, and the placements of a DTensor parameter, mean to the optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform import fsdp, process_groups, torch_private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SHARD_AXES = ("shard", "dp_shard", "dp", "data")
_REPLICA_AXES = ("replicate", "dp_replicate", "replica")
# The ranks along such an axis hold different experts, and have different data, unlike those of tensor parallelism.
_EXPERT_AXES = ("ep", "expert", "experts")


def data_parallel_groups(mesh: DeviceMesh) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """Return the shard group and the replica group. Names decide, so the order of the axes does not matter."""
    if not hasattr(mesh, "mesh_dim_names") or mesh.get_coordinate() is None:
        raise ValueError(f"device_mesh={mesh!r} is not a DeviceMesh that this rank belongs to")
    if mesh.mesh_dim_names is None:
        if mesh.ndim > 1:
            raise ValueError('the axes of device_mesh have no names; pass mesh_dim_names=("replicate", "shard")')
        return (mesh.get_group() if mesh.size() > 1 else None), None
    shards, experts, replicas = (_axis_group(mesh, names) for names in (_SHARD_AXES, _EXPERT_AXES, _REPLICA_AXES))
    if shards is not None and experts is not None:
        names = [name for name in mesh.mesh_dim_names if mesh.get_group(name) in (shards, experts)]
        return process_groups.group_of_axes(mesh, names), replicas
    return shards or experts, replicas


def expert_groups(
    param: Any, name: str, mesh: DeviceMesh | None, ranks: Collection[int]
) -> tuple[ProcessGroup | None, ProcessGroup | None] | None:
    """If a DTensor is split over an expert axis among `ranks`, the shard and replica groups of this rank's part."""
    own = param.device_mesh
    axes = [axis for axis in _split_axes(param) if len(_ranks(own, axis) & set(ranks)) > 1]
    if len(axes) != 1 or count_experts(param, set(ranks)) == 1:
        return None
    mesh, experts = mesh or process_groups.root_mesh(own), _ranks(own, axes[0])
    others = [axis for axis in range(mesh.ndim) if mesh.size(axis) > 1 and experts != _ranks(mesh, axis) <= set(ranks)]
    replicas = [axis for axis in others if (mesh.mesh_dim_names or ())[axis] in _REPLICA_AXES]
    shards = [axis for axis in others if axis not in replicas]
    if max(len(shards), len(replicas)) > 1 or len(experts) * math.prod(map(mesh.size, others)) != len(ranks):
        raise ValueError(
            f"{name} is split over an expert axis, but its mesh does not tell which of the {len(ranks)} ranks hold the "
            'same experts. Pass a device_mesh with the axes ("dp", "ep"), or name them as the "process_group" of its '
            "parameter group"
        )
    return next(map(mesh.get_group, shards), None), next(map(mesh.get_group, replicas), None)


def is_split_among(param: Any, ranks: set[int]) -> bool:
    return any(len(_ranks(param.device_mesh, axis) & ranks) > 1 for axis in _split_axes(param))


def count_experts(param: Any, ranks: set[int]) -> int:
    """Into how many parts the expert axes of a DTensor split it among `ranks`."""
    own = param.device_mesh
    axes = [axis for axis in _split_axes(param) if own.mesh_dim_names and own.mesh_dim_names[axis] in _EXPERT_AXES]
    return math.prod(len(_ranks(own, axis) & ranks) for axis in axes) or 1


def check_axes(mesh: DeviceMesh, params: Sequence[Tensor], has_experts: Callable[[], bool]) -> None:
    """Refuse an axis whose ranks would train apart: one that is neither data-parallel nor used by a DTensor.

    If the model `has_experts`, an expert axis needs no DTensor among `params`.
    """
    meshes = {param.device_mesh for param in params if torch_private.is_dtensor(param)}  # type: ignore[attr-defined]
    used = [_ranks(other, axis) for other in meshes for axis in range(other.ndim)]
    for axis, name in enumerate(mesh.mesh_dim_names or ()):
        if name in _SHARD_AXES + _REPLICA_AXES or mesh.size(axis) == 1 or _ranks(mesh, axis) in used:
            continue
        if name in _EXPERT_AXES and not has_experts():
            raise ValueError(
                f"device_mesh has an expert axis {name!r}, but nothing tells which parameters are experts, and they "
                "would get the first rank's values. Pass them, frozen ones too, in a parameter group with a "
                '"process_group". If the model has none, drop device_mesh'
            )
        if name not in _EXPERT_AXES:
            raise ValueError(
                f"device_mesh has an axis {name!r} that is neither a shard axis {_SHARD_AXES}, a replica axis "
                f"{_REPLICA_AXES} nor an axis of any DTensor parameter. Rename it; or, if its ranks hold different "
                'parts of the model, pass only the data-parallel axes, such as mesh["dp"]; or, if they hold different '
                'experts, give those a parameter group with a "process_group"'
            )


def check_placements(param: Any, name: str, data_parallel: set[int]) -> None:
    """Refuse a DTensor whose ranks include a data-parallel peer: the peer must hold the same elements."""
    if count_experts(param, data_parallel) > 1:
        raise ValueError(
            f"{name} is split over an expert axis, so the ranks that would average it hold different experts. Pass it "
            'to the optimizer, in a group without a "process_group"'
        )
    for axis, placement in enumerate(param.placements):
        if placement.is_partial():
            raise ValueError(f"{name} is a DTensor with a Partial placement; redistribute it first")
        if not placement.is_replicate() and len(_ranks(param.device_mesh, axis) & data_parallel) > 1:
            raise ValueError(
                f"{name} is a DTensor that is already sharded over the data-parallel ranks, and not by fully_shard. "
                "Under tensor parallelism, pass the data-parallel axes as device_mesh or process_group. If it holds "
                'experts, and those ranks have different data, name the axis "ep"'
            )


def split_groups(param: Any) -> list[ProcessGroup]:
    """The groups over which the elements of a DTensor are divided."""
    return [param.device_mesh.get_group(axis) for axis in _split_axes(param)]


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


def _split_axes(param: Any) -> list[int]:
    axes = [axis for axis, placement in enumerate(param.placements) if not placement.is_replicate()]
    return [axis for axis in axes if param.device_mesh.size(axis) > 1]


def _axis_group(mesh: DeviceMesh, names: Sequence[str]) -> ProcessGroup | None:
    found = [name for axis, name in enumerate(mesh.mesh_dim_names or ()) if name in names and mesh.size(axis) > 1]
    if len(found) > 1:
        raise ValueError(f"the axes {found} of device_mesh have the same role; name one of them {_REPLICA_AXES[0]!r}")
    return mesh.get_group(found[0]) if found else None


def _ranks(mesh: DeviceMesh, axis: int) -> set[int]:
    return set(dist.get_process_group_ranks(mesh.get_group(axis)))
