"""Notices when a script edits a state dict and does not load it.

The entries of torch's state dict are the live ones, so such an edit changes the training. Ours are new dicts, and their
tensors may be copies. The edit cannot reach the state, and must not be lost in silence.

Each entry reports values that are replaced in it. A write to a copy shows in its version, even once it is gone. One
through `.data` or NumPy does not, so checksums are compared too. That reads the whole copy, and is done only once: at
the next step, or when the copy is dropped. A subclass of Tensor could see those writes for nothing, but would fail in
scripts that expect a plain one, as `nn.Parameter` and `torch.testing` do.
"""

from __future__ import annotations

import functools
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
from ..state.table import Reporting
from ..state.tensors import Expired, StateTensor
from .dcp_plans import is_unfilled
from .sharded import BoxedTensor
from .whole import Blank

_all: weakref.WeakSet[Edits] = weakref.WeakSet()


class _Summed:
    """The memory of a copy, as it was handed out."""

    def __init__(self, copy: Tensor) -> None:
        self.parts = _parts(copy)
        self._sums, self._users = [*map(sum_of, self.parts)], self._count_users()

    def has_changed(self) -> bool:
        return [*map(sum_of, self.parts)] != self._sums

    def has_new_alias(self) -> bool:
        return self._count_users() > self._users

    def _count_users(self) -> int:
        return sum(torch_private.storage_users(part.untyped_storage()) for part in self.parts)


class Edits:
    """Of the state dicts of one optimizer. It keeps none of them alive."""

    def __init__(self) -> None:
        self.was_found = False
        self._copies: list[weakref.ref[Tensor]] = []
        self._counters: list[Tensor] = []  # for each copy, a tensor without memory that has its version
        self._versions: list[int] = []
        self._summed: set[_Summed] = set()  # those that are yet to be compared
        self._checks: list[weakref.finalize[Any, Any]] = []  # each runs once: at a step, or as its subject goes
        _all.add(self)

    def follow(self, values: Mapping[str, Any], own_keys: Iterable[str], copied: Iterable[str]) -> dict[str, Any]:
        """Returns an entry to hand out. The `copied` keys are those that are not views of the state."""
        _hear_of_loads()
        self._count_versions(copies := [values[key] for key in copied])
        entry = dict.__new__(_Entry)
        dict.update(entry, values)
        entry.edits, entry.own_keys, entry.removed = self, (), {}
        if not any(isinstance(copy, Blank) for copy in copies):  # which stands for an entry that torch does not have
            entry.own_keys = tuple(own_keys)
            for copy in copies:
                self._summed.add(summed := _Summed(copy))
                self._check_later(copy, self._compare_sums, summed)
                self._check_later(entry, self._compare_memory, weakref.ref(copy), weakref.ref(summed))
        return entry

    def were_made(self) -> bool:
        while self._checks:
            self._checks.pop()()
        while self._summed:
            self.was_found |= self._summed.pop().has_changed()
        self.was_found = self.was_found or [counter._version for counter in self._counters] != self._versions
        if any(reference() is None for reference in self._copies):
            self._count_afresh()
        return self.was_found

    def forget(self) -> None:
        while self._checks:
            self._checks.pop().detach()
        self._summed.clear()
        self._count_afresh()
        self.was_found = False

    def let_go(self, taken: Collection[int]) -> None:
        """Another optimizer has taken these tensors, by id, for its own state."""
        if any(id(reference()) in taken for reference in self._copies):
            self.were_made()
            self._count_afresh(taken)

    def _check_later(self, subject: object, check: Callable[..., None], *arguments: object) -> None:
        self._checks.append(weakref.finalize(subject, check, *arguments))
        self._checks[-1].atexit = False

    def _compare_sums(self, summed: _Summed) -> None:
        """An alias, such as the copy's `.data`, may outlive it and be written later."""
        if not summed.has_new_alias():
            self._summed.discard(summed)
            self.was_found |= summed.has_changed()

    def _compare_memory(self, reference: weakref.ref[Tensor], summed: weakref.ref[_Summed]) -> None:
        """`copy.data = other` leaves the summed memory as it was, and can be seen only while the copy is alive."""
        if type(copy := reference()) is Tensor and (before := summed()) is not None:
            for part in before.parts:
                if copy.data_ptr() != part.data_ptr() and not is_unfilled(copy) and _has_other_values(copy, part):
                    self.was_found = True

    def _count_versions(self, copies: Iterable[Tensor]) -> None:
        for copy in _with_local_parts(copies).values():
            self._copies.append(weakref.ref(copy))
            self._counters.append(torch_private.version_counter(copy))
            self._versions.append(copy._version)

    def _count_afresh(self, left_out: Collection[int] = ()) -> None:
        alive = [copy for reference in self._copies if (copy := reference()) is not None]
        self._copies, self._counters, self._versions = [], [], []
        self._count_versions(copy for copy in alive if id(copy) not in left_out)


class _Entry(Reporting):
    edits: Edits
    own_keys: Collection[str]
    removed: dict[str, Any]  # of those, the values that may yet be put back

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` would refuse a call of `dict`

    def edit(self, change: Callable[[], Any]) -> Any:
        before, result = self.removed | {key: self[key] for key in self.own_keys if key in self}, change()
        self.removed = {key: value for key, value in before.items() if key not in self}
        is_emptied = bool(before) and not self
        if is_emptied or any(_has_other_values(self.get(key), value) for key, value in before.items()):
            self.edits.was_found = True
        return result


def _has_other_values(new: object, old: object) -> bool:
    """To move, convert, gather or wrap a tensor is no edit. An entry that is put into the state gets the live ones."""
    if new is old or isinstance(new, StateTensor) or isinstance(old, StateTensor):
        return False
    new, old = (torch.tensor(each, device="cpu") if isinstance(each, int | float) else each for each in (new, old))
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new.is_meta:
        return False
    if torch_private.is_dtensor(new) != torch_private.is_dtensor(old):
        return False
    news, olds = _parts(new), _parts(old)
    if [part.shape for part in news] != [part.shape for part in olds]:
        return True
    return not all(as_bytes(one).equal(as_bytes(other.to(one))) for one, other in zip(news, olds, strict=True))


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
    taken = _with_local_parts(value for value in values if isinstance(value, Tensor))
    for edits in list(_all):
        edits.let_go(taken)
