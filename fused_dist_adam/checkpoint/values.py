"""Between a rank's stored state, and the values in a checkpoint: decoded moments and whole fp32 master weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import Master
from ..kernels.precision import SCALE_BLOCK, decode_moment, encode_moment, join_master, split_master
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.state import MASTER_KEYS, MOMENTS, SCALES, fragment_states

MASTER = MASTER_KEYS[Master.COPY]
REMAINDER = MASTER_KEYS[Master.REMAINDER]
STORED_KEYS = ("step", *MOMENTS, MASTER, REMAINDER, SCALES)

_PIECE = 512 * SCALE_BLOCK  # elements converted at once, which bounds the temporaries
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
        weights = _weights(self.info, self.fragment)[self.places]
        current = self.remainders[self.places]
        wanted = torch.where(weights == self.masters.bfloat16(), _ALMOST_HALF_STEP_UP, _HALF_STEP_DOWN).to(current)
        untouched = (current == _ALMOST_HALF_STEP_UP) | (current == _HALF_STEP_DOWN)
        self.remainders[self.places] = torch.where(untouched, wanted, current)

    def restore(self, masters: Tensor) -> None:
        """Give the fragment's `masters` their last bit back."""
        lost = (self.remainders[self.places] == _ALMOST_HALF_STEP_UP).to(masters.device)
        masters.view(torch.int32)[self.places.to(masters.device)] += lost


TieTable = dict[tuple[int, Fragment], Ties]  # by row and fragment


def saved_keys(info: ParamInfo, amsgrad: bool) -> list[str]:
    return [*MOMENTS[: 2 + amsgrad], *([MASTER] if info.precision.master != Master.NONE else [])]


def saved_dtype(info: ParamInfo, key: str) -> torch.dtype:
    if key == MASTER:
        return info.precision.param if info.precision.master == Master.NONE else torch.float32
    return torch.float32 if info.precision.scaled else info.precision.state


def is_stored_as_saved(info: ParamInfo, key: str) -> bool:
    return info.precision.master == Master.COPY if key == MASTER else not info.precision.scaled


def read(info: ParamInfo, key: str, fragment: Fragment, stored: dict[str, Tensor], out: Tensor, ties: TieTable) -> None:
    """Write the values of one fragment, whose state is `stored`, to the flat tensor `out`."""
    if is_stored_as_saved(info, key):
        out.copy_(stored[key])
    elif key != MASTER:
        for part, blocks in _pieces(fragment):
            out[part].copy_(decode_moment(stored[key][part], stored[SCALES][MOMENTS.index(key), blocks]))
    elif info.precision.master == Master.NONE:
        out.copy_(_weights(info, fragment))
    else:
        weights = _weights(info, fragment)
        for part, _ in _pieces(fragment):
            out[part].copy_(join_master(weights[part], stored[REMAINDER][part]))
        if found := ties.get((info.row, fragment)):
            found.restore(out)


def write(info: ParamInfo, key: str, values_of: Callable[[Fragment], Tensor]) -> TieTable:
    """Store the flat values of each fragment. They may be the stored tensors themselves."""
    ties: TieTable = {}
    for fragment, stored in fragment_states(info):
        values = values_of(fragment)
        if is_stored_as_saved(info, key):
            stored[key].copy_(values)
        elif key != MASTER:
            for part, blocks in _pieces(fragment):
                scales = stored[SCALES][MOMENTS.index(key), blocks]
                encode_moment(values[part].to(info.device, torch.float32), stored[key][part], scales)
        elif len(places := _write_remainders(values, fragment, stored[REMAINDER])):
            masters = values[places.to(values.device)].to(info.device, torch.float32)
            ties[info.row, fragment] = Ties(info, fragment, stored[REMAINDER], places, masters)
    return ties


def _write_remainders(masters: Tensor, fragment: Fragment, remainders: Tensor) -> Tensor:
    """Returns the places of the ties."""
    places = []
    for part, _ in _pieces(fragment):
        piece = masters[part].to(remainders.device, torch.float32)
        weights, remainders[part] = split_master(piece)
        places.append(((weights != piece.bfloat16()) & ~piece.isnan()).nonzero().flatten() + part.start)
    return torch.cat(places)


def _weights(info: ParamInfo, fragment: Fragment) -> Tensor:
    flat = info.weight if info.weight is not None and info.was_converted() else info.flatten(info.data.detach())
    return flat[fragment.start : fragment.stop]


def _pieces(fragment: Fragment) -> Iterator[tuple[slice, slice]]:
    """Runs of elements, each with the run of its scales."""
    for start in range(0, fragment.numel, _PIECE):
        yield slice(start, start + _PIECE), slice(start // SCALE_BLOCK, (start + _PIECE) // SCALE_BLOCK)
