"""Which elements this rank updates, and how the other ranks get them.

Megatron's DDP keeps reducing the gradients. With `use_distributed_optimizer` its buckets are our buckets: it scatters
the gradients and gathers the weights, over the groups that we give it. Without, it all-reduces, and we gather.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ...comm.groups import new_shard_groups
from ...comm.topology import Topology
from ...plan.layout import Fragment
from ...state.param_info import ParamInfo
from ...state.placement import Placement
from .placements import in_megatron_buffers, in_own_buckets

_NEED_THE_WHOLE_GROUP = {
    "reduce_scatter_with_fp32_accumulation": "the replicas are summed in the gradients' dtype. Use grad_reduce_in_fp32",
    "nccl_ub": "Megatron has registered its buffers with the whole data-parallel group. Drop one of the two",
    "use_sharp": "only Megatron's own group has SHARP, and the shard groups would not. Drop one of the two",
}

_latest: weakref.WeakKeyDictionary[Any, weakref.ref[Shards]] = weakref.WeakKeyDictionary()  # by chunk


class Owned:
    """A fragment: the elements `start:stop` of a model's parameter, and a flat view of them."""

    def __init__(self, placement: Placement, info: ParamInfo, chunk: int, fragment: Fragment, replica: int) -> None:
        assert info.name is not None and info.weight is not None
        self.name = info.name
        self.param: Any = info.param
        self.chunk = chunk
        self.start, self.stop = fragment.start, fragment.stop
        self.weight = info.weight[self.start : self.stop]
        self.replica = replica  # how many ranks of the data-parallel group before this one hold the same fragment
        self.label = f"{self.name}[{self.start}:{self.stop}]"
        self._placement = placement
        self._info = info

    @property
    def has_moved(self) -> bool:
        return self._placement.has_moved(self._info)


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


def cut_groups(chunk: Any, counts: tuple[int, int], with_experts: bool) -> dict[bool, Topology]:
    """The grids of dense parameters (`False`) and of experts (`True`). Every rank of the job calls it."""
    grids = {False: Topology(*new_shard_groups(chunk.intra_dp_cp_group, counts[0]))}
    if with_experts:
        grids[True] = Topology(*new_shard_groups(chunk.intra_expt_dp_group, counts[1]))
    return grids


class Shards:
    """This rank's fragments of all chunks, under one `Placement` for the dense parameters and one for the experts."""

    def __init__(self, chunks: Sequence[Any], grids: Mapping[bool, Topology], in_megatrons_buffers: bool) -> None:
        self.chunks = list(chunks)
        self.owned: list[Owned] = []
        self.names = {
            param: f"{index}.{name.removeprefix('module.')}"
            for index, chunk in enumerate(chunks)
            for name, param in chunk.module.named_parameters()
            if param.requires_grad
        }
        self._in_megatrons_buffers = in_megatrons_buffers
        self._placements: list[Placement] = []
        _latest.update(dict.fromkeys(chunks, weakref.ref(self)))
        chunk_of = {param: index for index, chunk in enumerate(chunks) for param in chunk.parameters()}
        place = in_megatron_buffers if in_megatrons_buffers else in_own_buckets
        for placement, infos, replica in place(chunks, grids, self.names):
            self._placements.append(placement)
            self.owned += [
                Owned(placement, info, chunk_of[info.param], fragment, replica)
                for info in infos
                for fragment in info.fragments
            ]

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
        for placement in self._placements:
            placement.gather()

    def finish_gather(self) -> None:
        """Wait for gathers in flight, which read this rank's weights."""
        for buckets in self._bucket_groups():
            if buckets.param_gather_handle is not None:
                buckets.start_param_sync(force_sync=True)

    def _bucket_groups(self) -> list[Any]:
        return [each for chunk in self.chunks for each in chunk.bucket_groups + chunk.expert_parallel_bucket_groups]
