"""The dicts behind `optimizer.state`. They report what a script does, so that a step need not search them."""

from __future__ import annotations

import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import Any, Self

from torch import Tensor

from .._platform import torch_private

_EDITS = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
_READS = ("__getitem__", "__iter__", "__or__", "__ror__", "copy", "get", "items", "values")
_probe = SimpleNamespace(theirs={})
_UNSHARED = sys.getrefcount(_probe.theirs)  # what this call gives for an attribute that nothing else refers to


class Activity:
    was_edited = False  # since the edits were last taken over
    was_read = False  # ever: from then on the script may hold the tensors, and move their memory

    def __init__(self, finish_copies: Callable[[], None]) -> None:
        self.finish_copies = finish_copies  # waits for offloaded state that is still being copied to the host


class Reporting(dict[Any, Any]):
    """A dict that scripts and frameworks get to see. Each change to it goes through `edit`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """The helpers of Accelerate and Lightning rebuild a dict as `type(old)(items)`. They get an ordinary one."""
        return dict(*args, **kwargs)

    def __init_subclass__(cls) -> None:
        torch_private.walk_like_a_dict(cls)

    def edit(self, change: Callable[[], Any]) -> Any:
        raise NotImplementedError


class _Live(Reporting):
    activity: Activity

    @classmethod
    def empty(cls, activity: Activity) -> Self:
        new = dict.__new__(cls)
        new.activity = activity
        return new


class Entry(_Live):
    """`optimizer.state[param]`."""

    _on_edit: weakref.WeakMethod[Any] | None = None
    _row = -1

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def watch(self, on_edit: weakref.WeakMethod[Any], row: int) -> None:
        """Have `on_edit(row, entry)` called after each edit."""
        self._on_edit, self._row = on_edit, row

    def edit(self, change: Callable[[], Any]) -> Any:
        result = change()
        self.activity.was_edited = True
        if self._on_edit is not None and (call := self._on_edit()) is not None:
            call(self._row, self)
        return result


class Table(_Live):
    """`optimizer.state`. Besides parameters, a script may use any other key, as it can in torch."""

    def __missing__(self, param: Tensor) -> Entry:
        if not isinstance(param, Tensor):
            raise KeyError(f"optimizer.state is keyed by parameter, not by {param!r}; try state[param][{param!r}]")
        dict.__setitem__(self, param, entry := Entry.empty(self.activity))
        return entry

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self.items()))

    def edit(self, change: Callable[[], Any]) -> Any:
        result = change()
        self.activity.was_edited = self.activity.was_read = True
        self.activity.finish_copies()
        return result


def peek(table: Mapping[Any, Any], key: object) -> Any:
    """Read an entry without setting `was_read`, which is meant for the script's reads."""
    return dict.get(table, key, {}) if isinstance(table, dict) else table.get(key, {})


def _noting_edit(name: str) -> Callable[..., Any]:
    def method(self: Reporting, /, *args: Any, **kwargs: Any) -> Any:
        return self.edit(lambda: getattr(dict, name)(self, *args, **kwargs))

    return method


def _noting_read(name: str) -> Callable[..., Any]:
    def method(self: Table, *args: Any) -> Any:
        self.activity.was_read = True
        self.activity.finish_copies()
        return getattr(dict, name)(self, *args)

    return method


for _name in _EDITS:
    setattr(Reporting, _name, _noting_edit(_name))
for _name in _READS:
    setattr(Table, _name, _noting_read(_name))


class _Mirror:
    def __init__(self, theirs: dict[Any, Any], ours: Entry | Table) -> None:
        self.theirs, self.ours = theirs, ours
        self._items: list[object] = []

    def push(self) -> None:
        for key in self.theirs.keys() - dict.keys(self.ours):
            del self.theirs[key]
        self.theirs.update(dict.items(self.ours))
        self._items = [*self.theirs, *self.theirs.values()]

    def pull(self) -> None:
        items = [*self.theirs, *self.theirs.values()]
        if len(items) != len(self._items) or not all(map(operator.is_, items, self._items)):
            self._items = items
            dict.clear(self.ours)
            self.ours.update(self.theirs)  # which counts as the script's edit


class Mirrors:
    """Dicts that a script has put into `optimizer.state`, and that we have replaced with our own.

    Under torch's optimizers those dicts stay in use, so a script may keep one and edit it later. We therefore copy
    edits between its dict and ours, in both directions. Each has a `place`, such as a row, which holds at most one.
    """

    def __init__(self) -> None:
        self._mirrors: dict[Hashable, _Mirror] = {}

    def note(self, place: Hashable, theirs: object, ours: Entry | Table) -> None:
        """`ours` has taken over from `theirs`."""
        self._mirrors.pop(place, None)
        if isinstance(theirs, dict) and not isinstance(theirs, Entry | Table):
            self._mirrors[place] = _Mirror(theirs, ours)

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
