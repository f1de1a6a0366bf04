"""Between a rank's stored state, and the values in a checkpoint: decoded moments and whole fp32 master weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._platform.copies import Downloads
from .._platform.storage_views import has_memory
from ..domain import Domain
from ..errors import Problem
from ..kernels.precision import split_master
from ..plan.layout import Fragment
from ..state.formats import MASTER, REMAINDER, StateSchema, Stored, Unrepresentable, runs
from ..state.param_info import ParamInfo

Entries = dict[int, dict[str, Any]]  # by row


@dataclass
class Ties:
    """The loaded master weights of one fragment that lie exactly halfway between two bf16 values.

    We round such a tie away from zero, and store a remainder of minus half a step. Torch rounds it to the even value,
    which may be the one nearer to zero. A model that torch rounded then needs plus half a step, which is one more than
    a remainder can hold. So we store the largest remainder, and add the missing bit when saving. Which case applies is
    known only once the model's weights are loaded too, which may happen after the optimizer's state.
    """

    info: ParamInfo
    fragment: Fragment
    places: Tensor  # in the fragment
    masters: Tensor

    def match_weights(self) -> None:
        """Choose each remainder by the way in which the model's present weight was rounded."""
        info = self.info
        if REMAINDER not in info.state or self.fragment not in info.fragments:  # it has been laid out again
            return
        if not has_memory(info.state[REMAINDER]) or not has_memory(info.data):  # the script has freed it for now
            return
        remainders = info.fragment_states()[info.fragments.index(self.fragment)][REMAINDER]
        weights = info.current_weights(self.fragment)[self.places]
        places = self.places.to(remainders.device)  # the state may be offloaded
        current = remainders[places]
        half_step_down, almost_half_step_up = torch.iinfo(current.dtype).min, torch.iinfo(current.dtype).max
        wanted = torch.where(weights == self.masters.bfloat16(), almost_half_step_up, half_step_down).to(current)
        untouched = (current == almost_half_step_up) | (current == half_step_down)
        remainders[places] = torch.where(untouched, wanted, current)

    def restore(self, masters: Tensor, remainders: Tensor) -> None:
        """Give the fragment's `masters` their last bit back."""
        limits = torch.iinfo(remainders.dtype)
        lost = (remainders[self.places.to(remainders.device)] == limits.max).to(masters.device, torch.int32)
        masters.view(torch.int32)[self.places.to(masters.device)] += lost << (16 - limits.bits)


TieTable = dict[tuple[int, Fragment], Ties]  # by row and fragment


def _find_ties(info: ParamInfo, fragment: Fragment, masters: Tensor) -> TieTable:
    found = []
    for run in runs(fragment.numel, info.device):
        floats = masters[run].to(info.device, torch.float32)
        found.append(((split_master(floats)[0] != floats.bfloat16()) & ~floats.isnan()).nonzero().flatten() + run.start)
    if not len(places := torch.cat(found)):
        return {}
    tied = masters[places.to(masters.device)].to(info.device, torch.float32)
    return {(info.row, fragment): Ties(info, fragment, places, tied)}


def saved_keys(domain: Domain, info: ParamInfo) -> tuple[str, ...]:
    return info.formats.value_keys(domain.moments_of(info))


def saved_dtype(info: ParamInfo, key: str) -> torch.dtype:
    return info.formats.holding(key).value_dtype


def fingerprint(tensor: Tensor) -> bytes:
    if not tensor.numel():
        return b""
    # A copy, since `numpy()` would make the state's own storage impossible to resize.
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return hashlib.sha256(copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).numpy().data).digest()


def check_sign(rule: StateSchema, key: str, label: str, parts: Iterable[Tensor]) -> None:
    """Refuse a negative second moment. `parts` are those of the value under `key` that this rank is about to store."""
    if key in rule.squares and any((part < 0).any() for part in parts):
        raise ValueError(
            f"{label} has negative elements, but it is a mean of squares: its root would make the weights NaN. Was it "
            f"damaged, or swapped with {rule.moments[0]!r}? To go on with it, take clamp(min=0)"
        )


def check_representable(info: ParamInfo, parts: Iterable[Mapping[str, Tensor]]) -> None:
    """Refuse moments that the format could not store. Each of `parts` has all of them, flat, for one fragment."""
    format = info.formats.moments
    for values in parts if format.may_refuse else ():
        numel, fields = len(next(iter(values.values()))), format.fields(list(values))
        scratch = {key: torch.empty(f.size(numel), dtype=f.dtype, device=info.device) for key, f in fields.items()}
        try:
            format.write(values, scratch)
        except Unrepresentable:
            raise ValueError(Problem.BAD_CODES.value.format(info.label)) from None


def read(
    info: ParamInfo,
    key: str,
    fragment: Fragment,
    stored: Stored,
    out: Tensor,
    ties: TieTable,
    downloads: Downloads | None = None,
) -> None:
    """Write one value of a fragment, whose state is `stored`, to the flat tensor `out`.

    An `out` on the host comes with `downloads`, and is complete when they have finished.
    """
    copy = Tensor.copy_ if downloads is None else downloads.copy
    device = next(iter(stored.values())).device  # offloaded state is decoded on the host
    info.formats.holding(key).read(key, stored, lambda: info.current_weights(fragment).to(device), out, copy)
    if key == MASTER and REMAINDER in stored and (found := ties.get((info.row, fragment))):
        if downloads is not None:
            downloads.finish()
        found.restore(out, stored[REMAINDER])


def read_owned(info: ParamInfo, key: str, flat: Tensor, ties: TieTable, downloads: Downloads | None = None) -> None:
    """As `read`, for all of this rank's fragments. `flat` has an element for each of the parameter's."""
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        read(info, key, fragment, stored, flat[fragment.start : fragment.stop], ties, downloads)


def write(info: ParamInfo, values: Mapping[str, Callable[[Fragment], Tensor]]) -> TieTable:
    """Store values, each given as a function that returns a fragment's flat part of it."""
    ties: TieTable = {}
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        parts = {key: part_of(fragment) for key, part_of in values.items()}
        for format in info.formats:
            if held := {key: part for key, part in parts.items() if info.formats.holding(key) is format}:
                format.write(held, stored)
        if MASTER in parts and REMAINDER in stored:
            ties |= _find_ties(info, fragment, parts[MASTER])
    return ties
