"""The state as this rank's boxes of whole tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._platform import fsdp
from .._platform.copies import Downloads
from ..domain import Domain
from ..plan import layout
from ..plan.layout import Box, Fragment
from ..state.formats import MASTER
from ..state.memory import StateMemory
from ..state.param_info import ParamInfo
from . import tensor_parallel
from .boxed import BoxedTensor
from .ties import TieTable
from .values import read, saved_dtype
from .whole import Entries


def expose(domain: Domain, ties: TieTable) -> Entries:
    """Views of the live state, or copies on the CPU of what has to be decoded."""
    silent = tensor_parallel.silent_rows(domain.infos, domain.topology)
    entries: Entries = {}
    downloads = Downloads()
    for info in domain.infos:
        if info.is_placed:
            step = domain.state.steps[info.row]
            entries[info.row] = {"step": exposed_step(domain, info)}
            entries[info.row] |= {
                key: _expose(info, key, step, domain.state.memory, ties, info.row not in silent, downloads)
                for key in saved_keys(domain, info)
            }
    downloads.finish()
    return entries


def saved_keys(domain: Domain, info: ParamInfo) -> list[str]:
    keys = list(info.formats.value_keys(domain.moments_of(info)))
    if info.precision.param.itemsize == 2 and MASTER not in keys:
        keys.append(MASTER)  # dcp.load fails on a missing key, and the next run may keep masters
    return keys


def exposed_step(domain: Domain, info: ParamInfo) -> Tensor:
    """The live count if the moments are live too, so that `dcp.load` changes both or neither."""
    step = domain.state.steps[info.row]
    return step if info.formats.moments.is_plain else step.clone()


class LostLoad:
    """Notices that `dcp.load` has filled entries that are only copies of the state: it writes their step counts."""

    def __init__(self, domain: Domain, entries: Entries) -> None:
        self._steps = [entries[row]["step"] for row in entries if not domain.infos[row].formats.moments.is_plain]
        self._versions = fsdp.versions(self._steps)

    def has_happened(self) -> bool:
        return fsdp.versions(self._steps) != self._versions


def fits(info: ParamInfo, value: BoxedTensor) -> bool:
    return info.is_placed and value.extents() == [box for part in info.fragments for box in _boxes(info, part)]


def flat_values(info: ParamInfo, value: BoxedTensor, fragment: Fragment) -> Tensor:
    flats = [value.boxes[box.offsets].permute(info.order).reshape(-1) for box in _boxes(info, fragment)]
    return flats[0] if len(flats) == 1 else torch.cat(flats)


def _expose(
    info: ParamInfo, key: str, step: Tensor, memory: StateMemory, ties: TieTable, is_written: bool, downloads: Downloads
) -> Tensor:
    dtype, is_live = saved_dtype(info, key), info.formats.holding(key).is_plain
    device = info.device if is_live and not memory.on_host else torch.device("cpu")
    if not info.param.numel():  # without a box, it would be missing from the checkpoint
        return torch.zeros(info.param.shape, dtype=dtype, device=device)
    views = {}
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        flat = stored[key] if is_live else torch.empty(fragment.numel, dtype=dtype, device=device)
        if not is_live:
            read(info, key, fragment, stored, flat, ties, downloads)
        boxes = _boxes(info, fragment)
        for box, run in zip(boxes, flat.split([math.prod(box.sizes) for box in boxes]), strict=True):
            views[box.offsets] = run.view([box.sizes[dim] for dim in info.order]).permute(_places(info))
    boxed = BoxedTensor(info.param.shape, dtype, device, views, is_written)
    boxed.stamp = (memory.moves, memory.moves.clone()) if is_live else (step, step.clone())
    return boxed


def _boxes(info: ParamInfo, fragment: Fragment) -> list[Box]:
    """A fragment is a run in the weight's memory order. Its boxes are in the coordinates of the whole parameter."""
    places, origin = _places(info), tensor_parallel.origin(info)
    return [
        Box(
            tuple(start + box.offsets[place] for start, place in zip(origin, places, strict=True)),
            tuple(box.sizes[place] for place in places),
        )
        for box in layout.boxes([info.shape[dim] for dim in info.order], fragment.start, fragment.stop)
    ]


def _places(info: ParamInfo) -> list[int]:
    return [info.order.index(dim) for dim in range(len(info.order))]
