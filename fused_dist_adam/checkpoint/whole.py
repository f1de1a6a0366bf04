"""The state as whole tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from .._platform.copies import Downloads
from ..comm import collectives
from ..comm.transport import Transport
from ..domain import Domain
from ..state.formats import MASTER
from ..state.param_info import ParamInfo
from ..state.placement import Bucket
from ..state.tensors import Unmarked
from . import slices, tensor_parallel
from .meeting import Together
from .values import Entries, TieTable, read, read_owned, saved_dtype, saved_keys


class Blank(Unmarked):
    """Zeros in pages that take no memory until they are written.

    Accelerate moves a new optimizer's state dict to the GPU and loads it again. The unsharded state might not fit
    there, so a blank stays where it is unless it is given a dtype too, as torch's own optimizers do.
    """

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.device):
            return self
        return self.detach().to(*args, **kwargs)


def blank(domain: Domain, infos: Sequence[ParamInfo]) -> Entries:
    """The state before the first step. It has every entry, since `dcp.load` fills only those that it is given."""
    entries: Entries = {}
    for info in infos:
        if info.is_placed or info.param.requires_grad:
            entries[info.row] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
            joined = slices.shape_of_all(info) if slices.are_joined(info) else None
            if joined is not None:
                entries[info.row]["step"] = torch.zeros(info.home.count, dtype=torch.float32, device="cpu")
            for key in saved_keys(domain, info):
                flat = untouched_zeros((joined or info.param.shape).numel(), saved_dtype(info, key))
                shaped = flat.view(joined or info.param.shape) if joined or info.is_dtensor else info.unflatten(flat)
                entries[info.row][key] = shaped.as_subclass(Blank)
    return entries


def gather(domain: Domain, ties: TieTable, keep: bool, ranks: Together | None = None) -> Entries:
    """It is collective, unless this rank holds everything. Without `keep`, a rank only sends its part."""
    placed = [info for info in domain.infos if info.is_placed and info.home is domain.home]
    others = [info for info in domain.infos if info.is_placed and info.home is not domain.home]
    for info in filter(slices.are_joined, others):
        slices.joined_shape(info)  # all ranks raise before any sends
    transport = (ranks and ranks.transport) or domain.transport
    flats = {
        (info.row, key): torch.empty(info.numel, dtype=saved_dtype(info, key), device="cpu")
        for info in (placed if keep else [])
        for key in saved_keys(domain, info)
    }
    downloads = Downloads()
    if domain.topology.shards > 1:
        for bucket in (bucket for bucket in domain.placement.buckets if bucket.home is domain.home):
            for key in (*dict.fromkeys(key for info in bucket.infos for key in info.rule.moments), MASTER):
                _gather_bucket(domain, transport, bucket, key, ties, flats, downloads)
    else:
        for (row, key), flat in flats.items():
            read_owned(domain.infos[row], key, flat, ties, downloads)
    downloads.finish()
    entries = _gather_others(domain, others, ties, keep, ranks) if others else {}
    if not keep:
        return {}
    entries |= blank(domain, [info for info in domain.infos if not info.is_placed])
    steps = domain.state.steps.cpu()
    for info in placed:
        entries[info.row] = {"step": steps[info.row].clone()}
        for key in saved_keys(domain, info):
            entries[info.row][key] = tensor_parallel.joined(info, info.unflatten(flats.pop((info.row, key))))
    return dict(sorted(entries.items()))


def own_value(info: ParamInfo, key: str, ties: TieTable) -> Tensor:
    """A value in the parameter's shape, on all ranks that hold it. `gather` would send its whole bucket."""
    shard_group = info.home.topology.shard_group
    flat = _summed(_among_zeros(info, key, ties), [] if shard_group is None else [shard_group])
    return tensor_parallel.joined(info, info.unflatten(flat))


def _gather_others(
    domain: Domain, infos: Sequence[ParamInfo], ties: TieTable, keep: bool, ranks: Together | None
) -> Entries:
    """The parameters with ranks of their own. The device holds one slice of one value at a time."""
    groups, device = (ranks.groups[: len(domain.topology.groups)], ranks.device) if ranks else ([], domain.device)
    counts = torch.zeros(len(infos), max(info.home.count for info in infos), dtype=torch.float32, device=domain.device)
    for row, info in zip(counts, infos, strict=True):
        if info.home.topology.rank == 0:
            row[info.home.index] = domain.state.steps[info.row]
    entries: Entries = {}
    for steps, info in zip(_summed(counts.to(device), groups).cpu(), infos, strict=True):
        steps = steps[: info.home.count]
        is_one = not slices.are_joined(info) and len(steps.unique()) == 1
        entry = {"step": (steps[0] if is_one else steps).clone()}
        for key in saved_keys(domain, info):
            if info.is_dtensor:
                entry[key] = own_value(info, key, ties).cpu()
            else:
                entry[key] = _all_slices(info, key, ties, keep, groups, device)
        if keep:
            entries[info.row] = entry
    return entries


def _all_slices(
    info: ParamInfo, key: str, ties: TieTable, keep: bool, groups: Sequence[dist.ProcessGroup], device: torch.device
) -> Tensor:
    """Without `keep`, the result is empty."""
    dtype, shape = saved_dtype(info, key), slices.joined_shape(info) if info.is_slice else info.shape
    joined = torch.empty(shape if keep else 0, dtype=dtype, device="cpu")
    for index, part_shape in enumerate(info.slice_shapes or [shape]):
        part = torch.zeros(part_shape, dtype=dtype, device=device)
        if index == info.home.index and info.home.topology.replica_rank == 0:
            part.copy_(info.unflatten(_among_zeros(info, key, ties)))
        _summed(part, groups)
        if keep:
            (slices.part_of(info, joined, index) if info.is_slice else joined).copy_(part)
    return joined


def _among_zeros(info: ParamInfo, key: str, ties: TieTable) -> Tensor:
    flat = torch.zeros(info.numel, dtype=saved_dtype(info, key), device=info.device)
    read_owned(info, key, flat, ties)
    return flat


def _summed(tensor: Tensor, groups: Sequence[dist.ProcessGroup]) -> Tensor:
    """Each element is zero on all ranks but one. They are added as bytes, to keep every bit."""
    for group in groups if tensor.numel() else ():
        collectives.all_reduce(tensor.view(-1).view(torch.uint8), dist.ReduceOp.SUM, group, "a checkpoint").wait()
    return tensor


def _gather_bucket(
    domain: Domain,
    transport: Transport,
    bucket: Bucket,
    key: str,
    ties: TieTable,
    flats: dict[tuple[int, str], Tensor],
    downloads: Downloads,
) -> None:
    """The values travel as the weights do, a message at a time, so the device never holds more than one."""
    infos = [info for info in bucket.infos if key in saved_keys(domain, info)]
    if not infos:
        return
    layout = bucket.layout
    dtype = functools.reduce(torch.promote_types, [saved_dtype(info, key) for info in infos])
    whole = torch.zeros(layout.message_numel, dtype=dtype, device=domain.device)
    shard = whole.view(layout.shards, -1)[domain.topology.shard_rank]
    owned = [(info, *pair) for info in infos for pair in zip(info.fragments, info.fragment_states(), strict=True)]
    targets = [flats.get((row, key)) for row in bucket.rows]
    for message in bucket.messages:
        for info, fragment, stored in owned:
            if fragment.message == message.index:
                start = fragment.offset - message.index * layout.shard_numel
                read(info, key, fragment, stored, shard[start : start + fragment.numel], ties)
        transport.gather(whole, shard, "a checkpoint")()
        for region, flat in zip(message.contents.regions, bucket.cut(message, targets), strict=True):
            if flat is not None:
                downloads.copy(flat, whole[region.offset : region.offset + region.numel])


def untouched_zeros(numel: int, dtype: torch.dtype) -> Tensor:
    if not numel:
        return torch.zeros(0, dtype=dtype, device="cpu")
    return torch.frombuffer(numpy.zeros(numel * dtype.itemsize, numpy.uint8), dtype=dtype)  # torch.zeros writes them
