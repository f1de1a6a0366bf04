"""Which elements this rank updates, and how the other ranks get them.

Megatron's DDP keeps reducing the gradients. With `use_distributed_optimizer` its buckets are our buckets: it scatters
the gradients and gathers the weights, over the groups that we give it. Without, it all-reduces, and we gather.
"""

from __future__ import annotations

import functools
import inspect
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor
from torch.distributed import ProcessGroup

from ...comm import collectives
from ...comm.groups import group_of_one, new_shard_groups
from ...comm.topology import Topology
from ...comm.transport import open_transport
from ...options import Options
from ...plan.layout import Item
from ...state.home import Home
from ...state.param_info import ParamInfo
from ...state.placement import BucketedPlacement

_BUCKET_BYTES = 128 * 2**20
_NEED_THE_WHOLE_GROUP = {
    "reduce_scatter_with_fp32_accumulation": "the replicas are summed in the gradients' dtype. Use grad_reduce_in_fp32",
    "nccl_ub": "Megatron has registered its buffers with the whole data-parallel group. Drop one of the two",
    "use_sharp": "only Megatron's own group has SHARP, and the shard groups would not. Drop one of the two",
}

_latest: weakref.WeakKeyDictionary[Any, weakref.ref[Shards]] = weakref.WeakKeyDictionary()  # by chunk


class Owned:
    """A fragment: the elements `start:stop` of a model's parameter, and a flat view of them."""

    def __init__(self, name: str, param: Any, flat: Tensor, start: int, stop: int, replica: int) -> None:
        """`name` starts with the number of the parameter's chunk. `flat` is all of the parameter's memory."""
        self.name = name
        self.param = param
        self.chunk = int(name.partition(".")[0])
        self.start, self.stop = start, stop
        self.weight = flat[start:stop]
        self.replica = replica  # how many ranks of the data-parallel group before this one hold the same fragment
        self.label = f"{name}[{start}:{stop}]"
        self._place = flat.data_ptr(), param.stride()

    @property
    def has_moved(self) -> bool:
        return (self.param.data_ptr(), self.param.stride()) != self._place


def is_expert(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def shards_of(chunk: Any) -> Shards | None:
    """Those of the newest optimizer that was built for a model chunk, while it lives."""
    return _latest[chunk]() if chunk in _latest else None


def shard_counts(chunk: Any, distributed_size: int | None, use_sharp: bool) -> tuple[int, int]:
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
    flags = vars(chunk.ddp_config) | {"use_sharp": use_sharp}
    for name, reason in _NEED_THE_WHOLE_GROUP.items():
        if chunk.ddp_config.use_distributed_optimizer and flags[name]:
            raise ValueError(f"{name}=True is not supported with distributed_size={distributed_size}: {reason}")
    return distributed_size, math.gcd(distributed_size, expert)


class Shards:
    """This rank's fragments of all chunks. Dense parameters and experts each have their own grid of ranks."""

    def __init__(self, chunks: Sequence[Any], counts: tuple[int, int], with_experts: bool) -> None:
        """`counts` come from `shard_counts`. Every rank of the job calls it."""
        self.chunks = list(chunks)
        self.owned: list[Owned] = []
        self.names = {
            param: f"{index}.{name.removeprefix('module.')}"
            for index, chunk in enumerate(chunks)
            for name, param in chunk.module.named_parameters()
            if param.requires_grad
        }
        self._in_megatrons_buffers = chunks[0].ddp_config.use_distributed_optimizer
        self._own_buckets: list[BucketedPlacement] = []
        grids = {False: Topology(*new_shard_groups(chunks[0].intra_dp_cp_group, counts[0]))}  # by `is_expert`
        if with_experts:
            grids[True] = Topology(*new_shard_groups(chunks[0].intra_expt_dp_group, counts[1]))
        _latest.update(dict.fromkeys(chunks, weakref.ref(self)))
        if self._in_megatrons_buffers:
            self._cut_megatrons_buckets(grids)
        else:
            self._move_into_own_buckets(grids)

    def check(self) -> None:
        """Raise unless the fragments are still the model's, and their gradients complete."""
        if any(shards_of(chunk) is not self for chunk in self.chunks):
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

    def after_update(self) -> None:
        """See to it that the next forward pass has every rank's new weights."""
        if not self._in_megatrons_buffers:
            self.gather()
            return
        for chunk in self.chunks:
            if not chunk.ddp_config.overlap_param_gather:  # otherwise its forward hooks gather
                chunk.start_param_sync()

    def gather(self) -> None:
        """Complete the weights now."""
        if self._in_megatrons_buffers:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        for placement in self._own_buckets:
            placement.gather()

    def finish_gather(self) -> None:
        """Wait for gathers in flight, which read this rank's weights."""
        for buckets in self._bucket_groups():
            if buckets.param_gather_handle is not None:
                buckets.start_param_sync(force_sync=True)

    def _bucket_groups(self) -> list[Any]:
        return [each for chunk in self.chunks for each in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]

    def _cut_megatrons_buckets(self, grids: Mapping[bool, Topology]) -> None:
        """Each rank of a shard group owns an equal part of each bucket of Megatron's DDP."""
        # Megatron's buckets need a shard group even for one shard.
        alone = group_of_one(any(grid.shards == 1 < grid.replicas for grid in grids.values()))
        first = self.chunks[0]
        instances = first.ddp_config.num_distributed_optimizer_instances
        for expert, grid in grids.items():
            if instances == 1:
                whole = first.intra_expt_dp_group if expert else first.intra_dp_cp_group
                lists = (each.expert_parallel_bucket_groups if expert else each.bucket_groups for each in self.chunks)
                shard_group = whole if grid.replicas == 1 else grid.shard_group or alone
                assert shard_group is not None
                _redirect([buckets for each in lists for buckets in each], shard_group, grid.replica_group)
            replica = first.inter_dist_opt_group.rank() if instances > 1 else grid.replica_rank
            buffers = (chunk.expert_parallel_buffers if expert else chunk.buffers for chunk in self.chunks)
            ranges = dict(pair for each in buffers for buffer in each for pair in _ranges(buffer, grid))
            for param, (start, stop) in ranges.items():
                if param in self.names and start < stop:
                    self.owned.append(Owned(self.names[param], param, param.data.view(-1), start, stop, replica))

    @torch.no_grad()
    def _move_into_own_buckets(self, grids: Mapping[bool, Topology]) -> None:
        """For a DDP that only all-reduces."""
        for expert, grid in grids.items():
            params = [param for param in self.names if is_expert(param) == expert and param.numel()]
            if not params:
                continue
            for param in params:
                param.data = param.data.contiguous()  # a fragment is also a range of `main_grad`
            infos = [ParamInfo(row, 0, self.names[param], param, Options()) for row, param in enumerate(params)]
            home = Home(grid, open_transport(grid.shard_group, params[0].device, grid))
            for info in infos:
                info.home = home
            placement = BucketedPlacement(home.transport, _items)
            placement.may_mirror = False  # as when Megatron moves the parameters into buffers of its own
            placement.place(infos)
            self._own_buckets.append(placement)
            for info in (info for bucket in placement.buckets for info in bucket.infos):
                assert info.name is not None and info.weight is not None
                for part in info.fragments:
                    self.owned.append(
                        Owned(info.name, info.param, info.weight, part.start, part.stop, grid.replica_rank)
                    )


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


def _redirect(bucket_groups: Sequence[Any], shard_group: ProcessGroup, replica_group: ProcessGroup | None) -> None:
    """Give the buckets of Megatron's DDP a smaller shard group, and follow each reduce-scatter with an all-reduce.

    Megatron's `num_distributed_optimizer_instances` is fixed when its groups are made, and is the same for experts.
    """
    relay = None if replica_group is None else _Relay(replica_group)
    for buckets in bucket_groups:
        buckets.intra_distributed_optimizer_instance_group = shard_group
        buckets.intra_distributed_optimizer_instance_size = shard_group.size()
        buckets.intra_distributed_optimizer_instance_rank = shard_group.rank()
        buckets.cached_param_buffer_shard_list = [None] * len(buckets.buckets)
        buckets.cached_grad_buffer_shard_list = [None] * len(buckets.buckets)
        vars(buckets).pop("start_grad_sync", None)
        if relay is not None:
            buckets.start_grad_sync = functools.partial(relay.start, buckets)
            _guard_megatrons_optimizer()


@functools.cache
def _guard_megatrons_optimizer() -> None:
    """It cuts each bucket by the whole group, so on redirected buckets it would read gradients that were not summed."""
    construct = DistributedOptimizer.__init__

    @functools.wraps(construct)
    def checked(*args: Any, **kwargs: Any) -> None:
        for chunk in inspect.signature(construct).bind(*args, **kwargs).arguments.get("model_chunks") or ():
            groups = (*getattr(chunk, "bucket_groups", ()), *getattr(chunk, "expert_parallel_bucket_groups", ()))
            if chunk in _latest and any("start_grad_sync" in vars(buckets) for buckets in groups):
                raise RuntimeError(
                    "fused_dist_adam has given this model's buckets the smaller groups of its distributed_size, which "
                    "Megatron's own optimizer cannot use. Build the model and its DistributedDataParallel again"
                )
        construct(*args, **kwargs)

    DistributedOptimizer.__init__ = checked


class _Reduction:
    """Stands in for the handle of a reduce-scatter, and is complete once the replicas are summed too."""

    def __init__(self, buckets: Any, whole: bool, group: ProcessGroup) -> None:
        self._scatter = buckets.grad_reduce_handle
        self._op = dist.ReduceOp.AVG if buckets.ddp_config.average_in_collective else dist.ReduceOp.SUM
        self._group = group
        shards = buckets.intra_distributed_optimizer_instance_size
        rank = buckets.intra_distributed_optimizer_instance_rank
        self._parts = [b.grad_data if whole else b.grad_data.view(shards, -1)[rank] for b in buckets.buckets]
        self._works: list[Any] | None = None

    def advance(self) -> None:
        if self._works is None:
            if self._scatter is not None:
                self._scatter.wait()  # on NCCL this orders the stream, and does not block the host
            self._works = [
                collectives.all_reduce(part, self._op, self._group, "Megatron's bucket") for part in self._parts
            ]

    def wait(self) -> None:
        self.advance()
        while self._works:
            self._works.pop().wait()


class _Relay:
    """A bucket's all-reduce starts with the next bucket's reduce-scatter, so that both overlap backward."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._previous: _Reduction | None = None

    def start(self, buckets: Any, force_all_reduce: bool | None = False) -> None:
        type(buckets).start_grad_sync(buckets, force_all_reduce=force_all_reduce)
        if isinstance(buckets.grad_reduce_handle, _Reduction):  # in the first step, Megatron may ask twice
            return
        reduction = _Reduction(buckets, bool(force_all_reduce), self._group)
        if buckets.grad_reduce_handle is None:  # without overlap_grad_reduce
            reduction.wait()
            return
        if self._previous is not None:
            self._previous.advance()
        buckets.grad_reduce_handle = self._previous = reduction
