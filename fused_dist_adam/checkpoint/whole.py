"""The state as whole tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from .._platform import torch_private
from ..storage.buckets import Block
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from ..storage.state import MOMENTS, fragment_states
from . import tensor_parallel
from .values import MASTER, TieTable, read, saved_dtype, saved_keys

Entries = dict[int, dict[str, Any]]  # by row


class Blank(Tensor):
    """Zeros in pages that take no memory until they are written.

    Accelerate moves a new optimizer's state dict to the GPU and loads it again. The unsharded state might not fit
    there, so a blank stays where it is unless it is given a dtype too, as torch's own optimizers do.
    """

    __torch_function__ = torch_private.PLAIN_TORCH_FUNCTION

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.device):
            return self
        return self.detach().to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def blank(sharding: Sharding, infos: Sequence[ParamInfo]) -> Entries:
    """The state before the first step. It has every entry, since `dcp.load` fills only those that it is given."""
    entries: Entries = {}
    for info in infos:
        if info.is_placed or info.param.requires_grad:
            entries[info.row] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
            for key in _keys(sharding, info):
                flat = _zeros(info.param.numel(), saved_dtype(info, key))
                shaped = flat.view(info.param.shape) if info.is_dtensor else info.unflatten(flat)
                entries[info.row][key] = shaped.as_subclass(Blank)
    return entries


def gather(sharding: Sharding, ties: TieTable, keep: bool) -> Entries:
    """It is collective over the shard group. A rank that does not `keep` the state only sends its part."""
    placed = [info for info in sharding.infos if info.is_placed]
    flats = {
        (info.row, key): torch.empty(info.numel, dtype=saved_dtype(info, key), device="cpu")
        for info in (placed if keep else [])
        for key in _keys(sharding, info)
    }
    if sharding.topology.shards > 1:
        for block in sharding.blocks:
            for key in (*MOMENTS, MASTER):
                _gather_block(sharding, block, key, ties, flats)
    else:
        for (row, key), flat in flats.items():
            for fragment, stored in fragment_states(sharding.infos[row]):
                read(sharding.infos[row], key, fragment, stored, flat[fragment.start : fragment.stop], ties)
    if not keep:
        return {}
    entries = blank(sharding, [info for info in sharding.infos if not info.is_placed])
    steps = sharding.state.steps.cpu()
    for info in placed:
        entries[info.row] = {"step": steps[info.row].clone()}
        for key in _keys(sharding, info):
            entries[info.row][key] = tensor_parallel.joined(info, info.unflatten(flats.pop((info.row, key))))
    return dict(sorted(entries.items()))


def _gather_block(
    sharding: Sharding, block: Block, key: str, ties: TieTable, flats: dict[tuple[int, str], Tensor]
) -> None:
    infos = [info for info in block.infos if key in _keys(sharding, info)]
    if not infos:
        return
    layout, topology = block.layout, sharding.topology
    dtype = functools.reduce(torch.promote_types, [saved_dtype(info, key) for info in infos])
    whole = torch.zeros(layout.bucket_numel, dtype=dtype, device=sharding.device)
    shard = whole.view(layout.shards, -1)[topology.shard_rank]
    owned = [(info, fragment, stored) for info in infos for fragment, stored in fragment_states(info)]
    for bucket in range(layout.buckets):
        for info, fragment, stored in owned:
            if fragment.bucket == bucket:
                start = fragment.offset - bucket * layout.shard_numel
                read(info, key, fragment, stored, shard[start : start + fragment.numel], ties)
        sharding.transport.gather(whole)()
        for offset, numel, flat in block.pieces(bucket, [flats.get((info.row, key)) for info in block.infos]):
            if flat is not None:
                flat.copy_(whole[offset : offset + numel])


def _keys(sharding: Sharding, info: ParamInfo) -> list[str]:
    return saved_keys(info, bool(sharding.groups[info.group]["amsgrad"]))


def _zeros(numel: int, dtype: torch.dtype) -> Tensor:
    if not numel:
        return torch.zeros(0, dtype=dtype, device="cpu")
    return torch.frombuffer(numpy.zeros(numel * dtype.itemsize, numpy.uint8), dtype=dtype)  # torch.zeros writes them
