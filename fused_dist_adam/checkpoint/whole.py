"""The state as whole tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .._platform.copies import Downloads
from ..comm.transport import Transport
from ..domain import Domain
from ..state.formats import MASTER
from ..state.param_info import ParamInfo
from ..state.placement import Bucket
from ..state.tensors import Unmarked
from . import tensor_parallel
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
            for key in saved_keys(domain, info):
                flat = untouched_zeros(info.param.numel(), saved_dtype(info, key))
                shaped = flat.view(info.param.shape) if info.is_dtensor else info.unflatten(flat)
                entries[info.row][key] = shaped.as_subclass(Blank)
    return entries


def gather(domain: Domain, ties: TieTable, keep: bool, transport: Transport | None = None) -> Entries:
    """It is collective over the shard group. A rank that does not `keep` the state only sends its part."""
    placed = [info for info in domain.infos if info.is_placed]
    flats = {
        (info.row, key): torch.empty(info.numel, dtype=saved_dtype(info, key), device="cpu")
        for info in (placed if keep else [])
        for key in saved_keys(domain, info)
    }
    downloads = Downloads()
    if domain.topology.shards > 1:
        for bucket in domain.placement.buckets:
            for key in (*dict.fromkeys(key for info in bucket.infos for key in info.rule.moments), MASTER):
                _gather_bucket(domain, transport or domain.transport, bucket, key, ties, flats, downloads)
    else:
        for (row, key), flat in flats.items():
            read_owned(domain.infos[row], key, flat, ties, downloads)
    downloads.finish()
    if not keep:
        return {}
    entries = blank(domain, [info for info in domain.infos if not info.is_placed])
    steps = domain.state.steps.cpu()
    for info in placed:
        entries[info.row] = {"step": steps[info.row].clone()}
        for key in saved_keys(domain, info):
            entries[info.row][key] = tensor_parallel.joined(info, info.unflatten(flats.pop((info.row, key))))
    return dict(sorted(entries.items()))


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
