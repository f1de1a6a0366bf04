"""Notices when a script edits a state dict and does not load it.

The entries of torch's state dict are the live ones, so such an edit changes the training. Ours are new dicts, and their
tensors may be copies. The edit cannot reach the state, and must not be lost in silence.

Operations in place show in a tensor's version, even once it is gone. Each entry looks for the rest itself, before a
step and when it is dropped: for a value that has been replaced, and for a write through `.data` or NumPy. Nothing here
keeps a dict alive.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._platform import patches, torch_private
from ..comm.broadcast import as_bytes, plain_parts
from ..runtime.readings import sum_of
from ..state.table import OwnDict
from ..state.tensors import Expired
from .sharded import BoxedTensor
from .whole import Blank

_all: weakref.WeakSet[Edits] = weakref.WeakSet()


class Edits:
    """Of the state dicts of one optimizer."""

    def __init__(self) -> None:
        self.was_found = False
        self._entries: list[weakref.ref[_Entry]] = []
        self._copies: list[weakref.ref[Tensor]] = []
        self._counters: list[Tensor] = []  # for each copy, a tensor without memory that has its version
        self._versions: list[int] = []
        _all.add(self)

    def follow(self, values: Mapping[str, Any], own_keys: Iterable[str], copied: Collection[str]) -> dict[str, Any]:
        """Returns an entry to hand out. The `copied` keys are those that are not views of the state."""
        _hear_of_loads()
        self._count_versions(values[key] for key in copied)
        entry = dict.__new__(_Entry)
        entry.update(values)
        # A blank stands for an entry that torch does not have yet.
        is_blank = any(isinstance(value, Blank) for value in values.values())
        entry.edits, entry.given = self, {} if is_blank else {key: values[key] for key in own_keys}
        entry.sums = {key: _sum(value) for key, value in entry.given.items() if key in copied}
        self._entries.append(weakref.ref(entry))
        return entry

    def were_made(self) -> bool:
        for entry in self._live_entries():
            entry.check()
        self.was_found = self.was_found or [counter._version for counter in self._counters] != self._versions
        if any(reference() is None for reference in self._copies):
            self._count_afresh()
        return self.was_found

    def forget(self, taken: Collection[int] = ()) -> None:
        """A dict has been loaded. Another optimizer may have `taken` tensors, by id, for its own state."""
        for entry in self._live_entries():
            entry.given = {key: entry[key] for key in entry.given if isinstance(entry.get(key), Tensor)}
            entry.sums = {}
        self._count_afresh(taken)
        self.was_found = False

    def holds_any(self, ids: Collection[int]) -> bool:
        return any(id(reference()) in ids for reference in self._copies)

    def _live_entries(self) -> list[_Entry]:
        entries = [entry for reference in self._entries if (entry := reference()) is not None]
        self._entries = [*map(weakref.ref, entries)]
        return entries

    def _count_versions(self, copies: Iterable[Tensor]) -> None:
        for copy in _with_local_parts(copies).values():
            self._copies.append(weakref.ref(copy))
            self._counters.append(torch_private.version_counter(copy))
            self._versions.append(copy._version)

    def _count_afresh(self, left_out: Collection[int] = ()) -> None:
        alive = [copy for reference in self._copies if (copy := reference()) is not None]
        self._copies, self._counters, self._versions = [], [], []
        self._count_versions(copy for copy in alive if id(copy) not in left_out)


class _Entry(OwnDict):
    edits: Edits
    given: dict[str, Tensor]
    sums: dict[str, list[int]]  # of the copies among those. Reading them takes time, so they are compared only once

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` would refuse a call of `dict`

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.check()

    def check(self) -> None:
        given, sums, self.sums = self.given, self.sums, {}
        replaced = {key: self[key] for key in given if self.get(key, given[key]) is not given[key]}
        self.edits.was_found = (
            self.edits.was_found
            or bool(given and not self)
            or any(_has_other_values(value, given[key]) for key, value in replaced.items())
            or any(_sum(given[key]) != before for key, before in sums.items())
        )
        self.given = {key: self[key] for key in given if isinstance(self.get(key), Tensor)}


def _has_other_values(new: object, old: Tensor) -> bool:
    """To move, convert, gather or wrap a tensor is no edit."""
    new = torch.tensor(new, device="cpu") if isinstance(new, int | float) else new
    if not isinstance(new, Tensor) or new.is_meta or torch_private.is_dtensor(new) != torch_private.is_dtensor(old):
        return False
    news, olds = _parts(new), _parts(old)
    if [part.shape for part in news] != [part.shape for part in olds]:
        return True
    return not all(as_bytes(one).equal(as_bytes(other.to(one))) for one, other in zip(news, olds, strict=True))


def _sum(tensor: Tensor) -> list[int]:
    return [*map(sum_of, _parts(tensor))]


def _parts(tensor: Tensor) -> list[Tensor]:
    if isinstance(torch_private.local_tensor(tensor), Expired):
        return []
    return [*tensor.boxes.values()] if isinstance(tensor, BoxedTensor) else plain_parts(tensor)


def _with_local_parts(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """By id. A DTensor and its local part count their edits apart."""
    return {id(part): part for tensor in tensors for part in (tensor, torch_private.local_tensor(tensor))}


@functools.cache
def _hear_of_loads() -> None:
    patches.wrap(Optimizer, "load_state_dict", _let_go)


def _let_go(run: Callable[[], None], self: Optimizer) -> None:
    """Torch's optimizers keep the tensors that they are given, and update them in place."""
    run()
    values = (value for entry in self.state.values() if isinstance(entry, dict) for value in entry.values())
    taken = _with_local_parts(value for value in values if isinstance(value, Tensor)).keys()
    for edits in [each for each in _all if each.holds_any(taken)]:
        edits.forget(taken)
