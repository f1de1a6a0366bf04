"""The state as this rank's boxes of whole tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..storage import layout
from ..storage.layout import Box, Fragment
from ..storage.param_info import Slot
from ..storage.sharding import Sharding
from ..storage.state import fragment_states
from . import tensor_parallel
from .boxed import BoxedTensor
from .values import MASTER, TieTable, is_stored_as_saved, read, saved_dtype, saved_keys
from .whole import Entries


def expose(sharding: Sharding, ties: TieTable) -> Entries:
    """Views of the live state, or copies on the CPU of what has to be decoded."""
    silent = tensor_parallel.silent_rows(sharding.slots, sharding.topology)
    entries: Entries = {}
    for slot in sharding.slots:
        if slot.is_placed:
            keys = saved_keys(slot, bool(sharding.groups[slot.group]["amsgrad"]))
            if slot.precision.param.itemsize == 2 and MASTER not in keys:
                keys.append(MASTER)  # dcp.load fails on a missing key, and the next run may keep masters
            step = sharding.state.steps[slot.row]
            entries[slot.row] = {"step": step}
            entries[slot.row] |= {key: _expose(slot, key, step, ties, slot.row not in silent) for key in keys}
    return entries


def fits(slot: Slot, value: BoxedTensor) -> bool:
    return slot.is_placed and value.extents() == [box for part in slot.fragments for box in _boxes(slot, part)]


def flat_values(slot: Slot, value: BoxedTensor, fragment: Fragment) -> Tensor:
    flats = [value.boxes[box.offsets].permute(slot.order).reshape(-1) for box in _boxes(slot, fragment)]
    return flats[0] if len(flats) == 1 else torch.cat(flats)


def _expose(slot: Slot, key: str, step: Tensor, ties: TieTable, is_written: bool) -> Tensor:
    dtype, is_live = saved_dtype(slot, key), is_stored_as_saved(slot, key)
    device = slot.device if is_live else torch.device("cpu")
    if not slot.param.numel():  # without a box, it would be missing from the checkpoint
        return torch.zeros(slot.param.shape, dtype=dtype, device=device)
    views = {}
    for fragment, stored in fragment_states(slot):
        flat = stored[key] if is_live else torch.empty(fragment.numel, dtype=dtype, device=device)
        if not is_live:
            read(slot, key, fragment, stored, flat, ties)
        boxes = _boxes(slot, fragment)
        for box, run in zip(boxes, flat.split([math.prod(box.sizes) for box in boxes]), strict=True):
            views[box.offsets] = run.view([box.sizes[dim] for dim in slot.order]).permute(_places(slot))
    boxed = BoxedTensor(slot.param.shape, dtype, device, views, is_written)
    boxed.stamp = None if is_live else (step, step.clone())
    return boxed


def _boxes(slot: Slot, fragment: Fragment) -> list[Box]:
    """A fragment is a run in the weight's memory order. Its boxes are in the coordinates of the whole parameter."""
    places, origin = _places(slot), tensor_parallel.origin(slot)
    return [
        Box(
            tuple(start + box.offsets[place] for start, place in zip(origin, places, strict=True)),
            tuple(box.sizes[place] for place in places),
        )
        for box in layout.boxes([slot.shape[dim] for dim in slot.order], fragment.start, fragment.stop)
    ]


def _places(slot: Slot) -> list[int]:
    return [slot.order.index(dim) for dim in range(len(slot.order))]
