"""The two ways of dividing a Megatron model over the ranks: along Megatron's own buckets, or along ours."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...comm.groups import group_of_one
from ...comm.topology import Topology
from ...comm.transport import open_transport
from ...options import Options
from ...plan.layout import Fragment, Item
from ...state.param_info import ParamInfo
from ...state.placement import BucketedPlacement, Placement
from .replicas import redirect

_BUCKET_BYTES = 128 * 2**20


class Placed(NamedTuple):
    placement: Placement
    infos: list[ParamInfo]
    replica: int  # how many ranks of the data-parallel group before this one hold the same fragments


class MegatronPlacement(Placement):
    """Equal parts of the buckets of Megatron's DDP, which also gathers them."""

    def __init__(self, buffers: Sequence[Any], grid: Topology, gathering: Sequence[Any]) -> None:
        """`gathering` are the model chunks whose gathers this placement starts."""
        super().__init__()
        self.ranges = dict(pair for buffer in buffers for pair in _ranges(buffer, grid))
        self._gathering = gathering

    def place(self, infos: Sequence[ParamInfo]) -> None:
        for info in infos:
            start, stop = self.ranges[info.param]
            info.weight = info.param.data.view(-1)
            info.fragments = [Fragment(0, start, stop, 0)] if start < stop else []

    def follow(self, moved: Sequence[ParamInfo]) -> ParamInfo | None:
        return next(iter(moved), None)  # the buffer is Megatron's

    def gather(self) -> None:
        for chunk in self._gathering:
            chunk.start_param_sync(force_sync=True)


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def in_megatron_buffers(
    chunks: Sequence[Any], grids: Mapping[bool, Topology], names: Mapping[Tensor, str]
) -> Iterator[Placed]:
    """`grids` are those of the dense parameters (`False`) and of the experts (`True`). All ranks of the job call it."""
    # Megatron's buckets need a shard group even for one shard.
    alone = group_of_one(any(grid.shards == 1 < grid.replicas for grid in grids.values()))
    first = chunks[0]
    instances = first.ddp_config.num_distributed_optimizer_instances
    for expert, grid in grids.items():
        if instances == 1:
            whole = first.intra_expt_dp_group if expert else first.intra_dp_cp_group
            lists = (chunk.expert_parallel_bucket_groups if expert else chunk.bucket_groups for chunk in chunks)
            shard_group = whole if grid.replicas == 1 else grid.shard_group or alone
            assert shard_group is not None
            redirect([buckets for each in lists for buckets in each], shard_group, grid.replica_group)
        buffers = [each for chunk in chunks for each in (chunk.expert_parallel_buffers if expert else chunk.buffers)]
        placement = MegatronPlacement(buffers, grid, () if expert else chunks)  # a chunk gathers its experts too
        infos = _infos((param for param in placement.ranges if param in names), names)
        placement.place(infos)
        yield Placed(placement, infos, first.inter_dist_opt_group.rank() if instances > 1 else grid.replica_rank)


def in_own_buckets(
    chunks: Sequence[Any], grids: Mapping[bool, Topology], names: Mapping[Tensor, str]
) -> Iterator[Placed]:
    """As `in_megatron_buffers`, for a DDP that only all-reduces. The parameters are moved."""
    for expert, grid in grids.items():
        if params := [param for param in names if is_expert(param) == expert and param.numel()]:
            for param in params:
                param.data = param.data.contiguous()  # a fragment is also a range of `main_grad`
            infos = _infos(params, names)
            placement = BucketedPlacement(grid, open_transport(grid.shard_group, params[0].device, grid), _items)
            with torch.no_grad():
                placement.place(infos)
            in_bucket_order = [info for bucket in placement.buckets for info in bucket.infos]
            yield Placed(placement, in_bucket_order, grid.replica_rank)


def _infos(params: Iterable[Tensor], names: Mapping[Tensor, str]) -> list[ParamInfo]:
    return [ParamInfo(row, 0, names[param], param, Options()) for row, param in enumerate(params)]


def _items(infos: Sequence[ParamInfo]) -> list[Item]:
    def key(info: ParamInfo) -> tuple[torch.dtype, int]:
        # On its own, a tied embedding is cut alike wherever it appears, which a checkpoint's replicas must be.
        return info.dtype, hasattr(info.param, "shared_embedding") and info.row + 1

    return [Item(info.row, info.numel, key(info), _BUCKET_BYTES // info.dtype.itemsize) for info in infos]


def _ranges(buffer: Any, grid: Topology) -> Iterator[tuple[Tensor, tuple[int, int]]]:
    """Each parameter of a DDP buffer, and the range of it that lies in this rank's shard, which may be empty."""
    for param, (begin, end, bucket_id) in buffer.param_index_map.items():
        bucket = buffer.buckets[bucket_id]
        size = bucket.grad_data.numel() // grid.shards
        first = bucket.offset + grid.shard_rank * size
        yield param, (max(first, begin) - begin, min(first + size, end) - begin)
