"""Follows the tensors of the state dicts that the script holds.

Under torch's optimizers they are the live state: an edit of one changes the training, and each step changes them. Ours
may be copies, so a script that relies on either gets an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor

from .._platform import torch_private
from ..state.memory import StateMemory
from ..state.tensors import Expired

OUT_OF_DATE = (
    "this sharded state dict is out of date, since the optimizer's state has changed. Call optimizer.state_dict() anew "
    "for each save; to return to a state, keep a copy.deepcopy() of the dict"
)


class Copies:
    """Notices an edit in place, as by the script or `dcp.load`, even of a copy that has been dropped since."""

    def __init__(self) -> None:
        self._copies: list[weakref.ref[Tensor]] = []
        self._counters: list[Tensor] = []  # for each copy, a tensor without memory that has its version
        self._versions: list[int] = []

    def add(self, copies: Iterable[Tensor]) -> None:
        """A DTensor and its local part count their edits apart."""
        parts = {id(part): part for copy in copies for part in (copy, torch_private.local_tensor(copy))}
        for copy in parts.values():
            self._copies.append(weakref.ref(copy))
            self._counters.append(torch_private.version_counter(copy))
            self._versions.append(copy._version)

    def were_edited(self) -> bool:
        if [counter._version for counter in self._counters] != self._versions:
            return True
        if any(reference() is None for reference in self._copies):
            self.forget_edits()
        return False

    def forget_edits(self) -> None:
        alive = [copy for reference in self._copies if (copy := reference()) is not None]
        self._copies, self._counters, self._versions = [], [], []
        self.add(alive)


class DTensors:
    """Makes them raise once they are out of date: decoded copies after a step, and views once the state has moved.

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
