"""Makes the DTensors of a sharded state dict raise once they are out of date.

Under torch's optimizers they are the live state, and each step changes them. Ours may be copies.
"""

from __future__ import annotations

import weakref

from torch import Tensor

from .._platform import torch_private
from ..state.memory import StateMemory
from ..state.tensors import Expired

OUT_OF_DATE = (
    "this sharded state dict is out of date, since the optimizer's state has changed. Call optimizer.state_dict() anew "
    "for each save; to return to a state, keep a copy.deepcopy() of the dict"
)


class DTensors:
    """Decoded copies expire after a step, and views once the state has moved.

    A DTensor has no hook that could check this when it is saved, as a `BoxedTensor` does.
    """

    def __init__(self) -> None:
        self._copies: list[weakref.ref[Tensor]] = []
        self._views: list[weakref.ref[Tensor]] = []
        self._memory: object = None

    def add(self, tensor: Tensor, is_view: bool) -> None:
        if torch_private.is_dtensor(tensor):
            (self._views if is_view else self._copies).append(weakref.ref(tensor))

    def expire(self, memory: StateMemory, is_stepping: bool) -> None:
        """Call it before each step, and before tensors are added."""
        stale: list[weakref.ref[Tensor]] = []
        if self._memory != (now := (id(memory), memory.moves._version)):
            stale, self._views, self._memory = self._views, [], now
        if is_stepping:
            stale, self._copies = stale + self._copies, []
        else:
            self._views = [reference for reference in self._views if reference() is not None]
        for reference in stale:
            if (tensor := reference()) is not None:
                Expired.put_into(tensor, OUT_OF_DATE)
