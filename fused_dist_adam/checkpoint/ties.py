"""The one case in which a bf16 weight and its remainder cannot hold an fp32 master weight exactly."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._platform.storage_views import has_memory
from ..kernels.precision import split_master
from ..storage.formats import REMAINDER, runs
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo

_HALF_STEP_DOWN, _ALMOST_HALF_STEP_UP = -0x8000, 0x7FFF


@dataclass
class Ties:
    """Loaded master weights of one fragment that lie halfway between two bf16 values, the nearer to zero being even.

    The remainder depends on how the model's weight was rounded, which is known only when that has been loaded too.
    Half a step up does not fit into 16 bits, so a weight that was rounded to even loses the master's last bit.
    """

    info: ParamInfo
    fragment: Fragment
    remainders: Tensor
    places: Tensor  # in the fragment
    masters: Tensor

    def settle(self) -> None:
        if not has_memory(self.remainders) or not has_memory(self.info.data):  # the script has freed it for now
            return
        weights = self.info.current_weights(self.fragment)[self.places]
        places = self.places.to(self.remainders.device)  # the state may be offloaded
        current = self.remainders[places]
        wanted = torch.where(weights == self.masters.bfloat16(), _ALMOST_HALF_STEP_UP, _HALF_STEP_DOWN).to(current)
        untouched = (current == _ALMOST_HALF_STEP_UP) | (current == _HALF_STEP_DOWN)
        self.remainders[places] = torch.where(untouched, wanted, current)

    def follow_state(self) -> None:
        """The state may have moved to other memory."""
        stored = self.info.fragment_states()[self.info.fragments.index(self.fragment)]
        self.remainders = stored.get(REMAINDER, self.remainders)

    def restore(self, masters: Tensor) -> None:
        """Give the fragment's `masters` their last bit back."""
        lost = (self.remainders[self.places.to(self.remainders.device)] == _ALMOST_HALF_STEP_UP).to(masters.device)
        masters.view(torch.int32)[self.places.to(masters.device)] += lost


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
