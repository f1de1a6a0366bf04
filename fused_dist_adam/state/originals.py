"""Dicts and tensors that a script has put into `optimizer.state`, and that we have replaced with our own.

Under torch's optimizers those objects stay in use, so a script may keep one and edit it later. We therefore copy edits
between its dict and ours, in both directions. If its tensor had to be copied, steps have since changed the copy, so
an edit of the original cannot be applied, and gives a warning.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..errors import Warnings
from .table import Entry, Table

_probe = SimpleNamespace(theirs={})
_UNSHARED = sys.getrefcount(_probe.theirs)  # what this call gives for an attribute that nothing else refers to


class _Mirror:
    def __init__(self, theirs: dict[Any, Any], ours: Entry | Table) -> None:
        self.theirs, self.ours = theirs, ours
        self._items: list[object] = []

    def push(self) -> None:
        self.theirs.clear()
        self.theirs.update(dict.items(self.ours))
        self._items = [*self.theirs, *self.theirs.values()]

    def pull(self) -> None:
        items = [*self.theirs, *self.theirs.values()]
        if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
            self._items = items
            dict.clear(self.ours)
            self.ours.update(self.theirs)  # which counts as the script's edit


class Originals:
    """Each has a `place`, such as a row and a key, which holds at most one."""

    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._mirrors: dict[Hashable, _Mirror] = {}
        self._copied: dict[Hashable, tuple[weakref.ref[Tensor], int, str]] = {}

    def note(self, place: Hashable, theirs: object, ours: Entry | Table | Tensor, label: str = "") -> None:
        """`ours` has taken over from `theirs`."""
        self._mirrors.pop(place, None)
        self._copied.pop(place, None)
        if theirs is ours or isinstance(theirs, Entry | Table):
            return
        if isinstance(theirs, dict) and not isinstance(ours, Tensor):
            self._mirrors[place] = _Mirror(theirs, ours)
        elif isinstance(theirs, Tensor) and not theirs.is_inference():
            self._copied[place] = weakref.ref(theirs), theirs._version, label

    def push(self) -> None:
        """Our dicts have changed."""
        for mirror in self._mirrors.values():
            mirror.push()

    def pull(self) -> None:
        """Look for the script's edits, and let go of what it has dropped."""
        for place, mirror in list(self._mirrors.items()):
            mirror.pull()
            if sys.getrefcount(mirror.theirs) == _UNSHARED:
                del self._mirrors[place]
        for place, (reference, version, label) in list(self._copied.items()):
            if (tensor := reference()) is None or tensor._version != version:
                del self._copied[place]
                if tensor is not None:
                    self._warnings.once(
                        f"the tensor that the script put into optimizer.state for {label} was copied, since its shape, "
                        "type or device did not fit, so a later edit of it has no effect. Edit what optimizer.state "
                        "now holds, or use full_state()",
                        key="an edit of a copied tensor",
                    )
