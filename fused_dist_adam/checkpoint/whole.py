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
from ..storage.param_info import Slot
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


def blank(sharding: Sharding, slots: Sequence[Slot]) -> Entries:
    """The state before the first step. It has every entry, since `dcp.load` fills only those that it is given."""
    entries: Entries = {}
    for slot in slots:
        if slot.is_placed or slot.param.requires_grad:
            entries[slot.row] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
            for key in _keys(sharding, slot):
                flat = _zeros(slot.param.numel(), saved_dtype(slot, key))
                shaped = flat.view(slot.param.shape) if slot.is_dtensor else slot.unflatten(flat)
                entries[slot.row][key] = shaped.as_subclass(Blank)
    return entries


def gather(sharding: Sharding, ties: TieTable, keep: bool) -> Entries:
    """It is collective over the shard group. A rank that does not `keep` the state only sends its part."""
    placed = [slot for slot in sharding.slots if slot.is_placed]
    flats = {
        (slot.row, key): torch.empty(slot.numel, dtype=saved_dtype(slot, key), device="cpu")
        for slot in (placed if keep else [])
        for key in _keys(sharding, slot)
    }
    if sharding.topology.shards > 1:
        for block in sharding.blocks:
            for key in (*MOMENTS, MASTER):
                _gather_block(sharding, block, key, ties, flats)
    else:
        for (row, key), flat in flats.items():
            for fragment, stored in fragment_states(sharding.slots[row]):
                read(sharding.slots[row], key, fragment, stored, flat[fragment.start : fragment.stop], ties)
    if not keep:
        return {}
    entries = blank(sharding, [slot for slot in sharding.slots if not slot.is_placed])
    steps = sharding.state.steps.cpu()
    for slot in placed:
        entries[slot.row] = {"step": steps[slot.row].clone()}
        for key in _keys(sharding, slot):
            entries[slot.row][key] = tensor_parallel.joined(slot, slot.unflatten(flats.pop((slot.row, key))))
    return dict(sorted(entries.items()))


def _gather_block(
    sharding: Sharding, block: Block, key: str, ties: TieTable, flats: dict[tuple[int, str], Tensor]
) -> None:
    slots = [slot for slot in block.slots if key in _keys(sharding, slot)]
    if not slots:
        return
    layout, topology = block.layout, sharding.topology
    dtype = functools.reduce(torch.promote_types, [saved_dtype(slot, key) for slot in slots])
    whole = torch.zeros(layout.bucket_numel, dtype=dtype, device=sharding.device)
    shard = whole.view(layout.shards, -1)[topology.shard_rank]
    owned = [(slot, fragment, stored) for slot in slots for fragment, stored in fragment_states(slot)]
    for bucket in range(layout.buckets):
        for slot, fragment, stored in owned:
            if fragment.bucket == bucket:
                start = fragment.offset - bucket * layout.shard_numel
                read(slot, key, fragment, stored, shard[start : start + fragment.numel], ties)
        sharding.transport.gather(whole)()
        for offset, numel, flat in block.pieces(bucket, [flats.get((slot.row, key)) for slot in block.slots]):
            if flat is not None:
                flat.copy_(whole[offset : offset + numel])


def _keys(sharding: Sharding, slot: Slot) -> list[str]:
    return saved_keys(slot, bool(sharding.groups[slot.group]["amsgrad"]))


def _zeros(numel: int, dtype: torch.dtype) -> Tensor:
    if not numel:
        return torch.zeros(0, dtype=dtype, device="cpu")
    return torch.frombuffer(numpy.zeros(numel * dtype.itemsize, numpy.uint8), dtype=dtype)  # torch.zeros writes them
