"""Which elements this rank updates, and how the other ranks get them.

Megatron's DDP keeps reducing the gradients. With `use_distributed_optimizer` its buckets are our buckets: it scatters
the gradients and gathers the weights, over the groups that we give it. Without, it all-reduces, and we gather.
"""

from __future__ import annotations

import abc
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...comm.groups import new_shard_groups
from ...comm.topology import Topology
from ...comm.transport import Transport, open_transport
from ...storage.layout import Item, plan_blocks
from .replicas import redirect

_BUCKET_BYTES = 128 * 2**20
_NEED_THE_WHOLE_GROUP = {
    "reduce_scatter_with_fp32_accumulation": "the replicas are summed in the gradients' dtype. Use grad_reduce_in_fp32",
    "nccl_ub": "Megatron has registered its buffers with the whole data-parallel group. Drop one of the two",
}

_latest: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the id of each chunk's newest Shards
_groups_of_one: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Owned:
    """A fragment: the elements `start:stop` of a model's parameter, and a flat view of them."""

    name: str
    chunk: int
    param: Any
    start: int
    stop: int
    weight: Tensor
    replica: int  # how many ranks of the data-parallel group before this one hold the same fragment

    @property
    def label(self) -> str:
        return f"{self.name}[{self.start}:{self.stop}]"

    @property
    def has_moved(self) -> bool:
        return bool(self.param.data_ptr() + self.start * self.weight.itemsize != self.weight.data_ptr())


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def shard_counts(chunk: Any, distributed_size: int | None) -> tuple[int, int]:
    """The sizes of the shard groups of dense parameters and of experts. It does not communicate."""
    dense, expert = chunk.intra_dp_cp_group.size(), getattr(chunk.intra_expt_dp_group, "size", lambda: 1)()
    if distributed_size in (None, dense):
        return dense, expert
    assert distributed_size is not None
    instances = chunk.ddp_config.num_distributed_optimizer_instances
    if instances > 1:
        raise ValueError(
            f"distributed_size={distributed_size} contradicts num_distributed_optimizer_instances={instances}, which "
            f"makes shard groups of {dense} ranks; drop one of the two"
        )
    if dense % distributed_size:
        raise ValueError(
            f"distributed_size={distributed_size} does not divide the {dense} data-parallel ranks (with context "
            f"parallelism); use one of {[size for size in range(1, dense + 1) if dense % size == 0]}"
        )
    for name, reason in _NEED_THE_WHOLE_GROUP.items():
        if chunk.ddp_config.use_distributed_optimizer and getattr(chunk.ddp_config, name):
            raise ValueError(f"{name}=True is not supported with distributed_size={distributed_size}: {reason}")
    return distributed_size, math.gcd(distributed_size, expert)


def cut_groups(chunk: Any, counts: tuple[int, int], with_experts: bool) -> dict[bool, Topology]:
    """The grids of dense parameters (`False`) and of experts (`True`). Every rank of the job calls it."""
    grids = {False: Topology(*new_shard_groups(chunk.intra_dp_cp_group, counts[0]))}
    if with_experts:
        grids[True] = Topology(*new_shard_groups(chunk.intra_expt_dp_group, counts[1]))
    return grids


class Shards(abc.ABC):
    def __init__(self, chunks: Sequence[Any]) -> None:
        self.chunks = list(chunks)
        self.owned: list[Owned] = []
        self.names = {
            param: f"{index}.{name.removeprefix('module.')}"
            for index, chunk in enumerate(chunks)
            for name, param in chunk.module.named_parameters()
            if param.requires_grad
        }
        _latest.update(dict.fromkeys(chunks, id(self)))

    def check(self) -> None:
        """Raise unless the fragments are still the model's, and their gradients complete."""
        if any(_latest[chunk] != id(self) for chunk in self.chunks):
            raise RuntimeError("a newer optimizer was built for these model chunks and has cut them anew; use that one")
        if any(buckets.grad_reduce_handle is not None for buckets in self._bucket_groups()):
            raise RuntimeError(
                "gradients are still being reduced; set the model config's finalize_model_grads_func, or call "
                "finish_grad_sync() on each chunk before the step"
            )
        for part in self.owned:
            if part.has_moved:
                raise RuntimeError(
                    f"parameter {part.name!r} has moved to other memory, so updates would miss it. Move or convert "
                    "the model before wrapping it in DDP, and edit weights in place"
                )

    @abc.abstractmethod
    def after_update(self) -> None:
        """See to it that the next forward pass has every rank's new weights."""

    @abc.abstractmethod
    def gather(self) -> None:
        """Complete the weights now."""

    def finish_gather(self) -> None:
        """Wait for gathers in flight, which read this rank's weights."""
        for buckets in self._bucket_groups():
            if buckets.param_gather_handle is not None:
                buckets.start_param_sync(force_sync=True)

    def _bucket_groups(self) -> list[Any]:
        return [each for chunk in self.chunks for each in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]

    def _own(self, chunk: int, param: Tensor, start: int, stop: int, replica: int) -> None:
        if start < stop and param in self.names:
            weight = param.data.view(-1)[start:stop]
            self.owned.append(Owned(self.names[param], chunk, param, start, stop, weight, replica))


class MegatronShards(Shards):
    """Equal parts of the buckets of Megatron's DDP."""

    def __init__(self, chunks: Sequence[Any], grids: Mapping[bool, Topology]) -> None:
        super().__init__(chunks)
        alone = _group_of_one(any(grid.shards == 1 < grid.replicas for grid in grids.values()))
        first = chunks[0]
        instances = first.ddp_config.num_distributed_optimizer_instances
        for expert, grid in grids.items():
            replica = first.inter_dist_opt_group.rank() if instances > 1 else grid.replica_rank
            if instances == 1:
                whole = first.intra_expt_dp_group if expert else first.intra_dp_cp_group
                lists = (chunk.expert_parallel_bucket_groups if expert else chunk.bucket_groups for chunk in chunks)
                shard_group = whole if grid.replicas == 1 else grid.shard_group or alone
                assert shard_group is not None
                redirect([buckets for each in lists for buckets in each], shard_group, grid.replica_group)
            for index, chunk in enumerate(chunks):
                for buffer in chunk.expert_parallel_buffers if expert else chunk.buffers:
                    for param, start, stop in _ranges(buffer, grid):
                        self._own(index, param, start, stop, replica)

    def after_update(self) -> None:
        for chunk in self.chunks:
            if not chunk.ddp_config.overlap_param_gather:  # otherwise its forward hooks gather
                chunk.start_param_sync()

    def gather(self) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)


class OwnShards(Shards):
    """Equal parts of buckets of our own, into which the parameters are moved."""

    def __init__(self, chunks: Sequence[Any], grids: Mapping[bool, Topology]) -> None:
        super().__init__(chunks)
        self._buckets: list[tuple[Transport, Tensor]] = []
        chunk_of = {param: index for index, chunk in enumerate(chunks) for param in chunk.parameters()}
        for expert, grid in grids.items():
            params = [param for param in self.names if is_expert(param) == expert and param.numel()]
            if params:
                self._place(params, grid, chunk_of)

    def after_update(self) -> None:
        self.gather()

    def gather(self) -> None:
        for wait in [transport.gather(bucket) for transport, bucket in self._buckets]:
            wait()

    def _place(self, params: Sequence[Tensor], grid: Topology, chunk_of: Mapping[Tensor, int]) -> None:
        transport = open_transport(grid.shard_group, params[0].device, grid)
        items = [
            # On its own, a tied embedding is cut alike wherever it appears, which a checkpoint's replicas must be.
            Item(row, p.numel(), (p.dtype, hasattr(p, "shared_embedding") and row + 1), _BUCKET_BYTES // p.itemsize)
            for row, p in enumerate(params)
        ]
        for layout in plan_blocks(items, grid.shards):
            block = transport.new_weights(layout.numel, params[layout.members[0].row].dtype)
            self._buckets += [(transport, bucket) for bucket in block.view(layout.buckets, -1)]
            for member in layout.members:
                param = params[member.row]
                place = torch.from_dlpack(block[member.offset : member.offset + member.numel])  # see buckets.py
                param.data = place.view(param.shape).copy_(param.data)
                for fragment in layout.fragments(member, grid.shard_rank):
                    self._own(chunk_of[param], param, fragment.start, fragment.stop, grid.replica_rank)


def _ranges(buffer: Any, grid: Topology) -> Iterator[tuple[Tensor, int, int]]:
    """Each parameter of a DDP buffer, and the range of it that lies in this rank's shard, which may be empty."""
    for param, (begin, end, bucket_id) in buffer.param_index_map.items():
        bucket = buffer.buckets[bucket_id]
        size = bucket.grad_data.numel() // grid.shards
        first = bucket.offset + grid.shard_rank * size
        yield param, max(first, begin) - begin, min(first + size, end) - begin


def _group_of_one(wanted: bool) -> ProcessGroup | None:
    """Megatron's buckets need a shard group even for one shard. Every rank of the job calls this."""
    world = dist.group.WORLD
    assert world is not None
    if any(Topology(world, None, world).gather_objects(wanted)) and world not in _groups_of_one:
        _groups_of_one[world] = dist.new_subgroups(1)[0]
    return _groups_of_one.get(world)
