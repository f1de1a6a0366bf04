"""The one case in which a bf16 weight and its remainder cannot hold a master weight exactly."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._platform.storage_views import has_memory
from ..kernels.precision import split_master
from ..plan.layout import Fragment
from ..state.formats import REMAINDER, runs
from ..state.param_info import ParamInfo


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
    remainders: Tensor
    places: Tensor  # in the fragment
    masters: Tensor

    def match_weights(self) -> None:
        """Choose each remainder by the way in which the model's present weight was rounded."""
        if not has_memory(self.remainders) or not has_memory(self.info.data):  # the script has freed it for now
            return
        weights = self.info.current_weights(self.fragment)[self.places]
        places = self.places.to(self.remainders.device)  # the state may be offloaded
        current = self.remainders[places]
        half_step_down, almost_half_step_up = torch.iinfo(current.dtype).min, torch.iinfo(current.dtype).max
        wanted = torch.where(weights == self.masters.bfloat16(), almost_half_step_up, half_step_down).to(current)
        untouched = (current == almost_half_step_up) | (current == half_step_down)
        self.remainders[places] = torch.where(untouched, wanted, current)

    def follow_state(self) -> None:
        """The state may have moved to other memory."""
        stored = self.info.fragment_states()[self.info.fragments.index(self.fragment)]
        self.remainders = stored.get(REMAINDER, self.remainders)

    def restore(self, masters: Tensor) -> None:
        """Give the fragment's `masters` their last bit back."""
        limits = torch.iinfo(self.remainders.dtype)
        lost = (self.remainders[self.places.to(self.remainders.device)] == limits.max).to(masters.device, torch.int32)
        masters.view(torch.int32)[self.places.to(masters.device)] += lost << (16 - limits.bits)


TieTable = dict[tuple[int, Fragment], Ties]  # by row and fragment


def find_ties(info: ParamInfo, fragment: Fragment, masters: Tensor, remainders: Tensor) -> TieTable:
    found = []
    for run in runs(fragment.numel, info.device):
        floats = masters[run].to(info.device, torch.float32)
        found.append(((split_master(floats)[0] != floats.bfloat16()) & ~floats.isnan()).nonzero().flatten() + run.start)
    if not len(places := torch.cat(found)):
        return {}
    tied = masters[places.to(masters.device)].to(info.device, torch.float32)
    return {(info.row, fragment): Ties(info, fragment, remainders, places, tied)}
