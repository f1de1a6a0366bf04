"""Notices when a script edits a state dict and does not load it.

The entries of torch's state dict are the live ones, so such an edit changes the training. Ours are new dicts, and their
tensors may be copies. The edit cannot reach the state, and must not be lost in silence.

Each entry reports values that are replaced in it, and a write to a copy shows in its version, so the next step sees
both. A write through `.data` or NumPy shows only in a checksum, which reads the whole copy. Checksums are compared at
the first step, then as seldom as keeps their cost low, and always before a save, as the copy is dropped, and at exit.
A subclass of Tensor could see those writes for nothing, but would fail in scripts that expect a plain one, as
`nn.Parameter` and `torch.testing` do.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._platform import patches, torch_private
from .._platform.cuda import is_capturing
from ..comm.broadcast import as_bytes, plain_parts
from ..errors import Problem, call_at_exit, exit_with
from ..runtime.readings import sum_of
from ..state.table import Reporting, peek
from ..state.tensors import Expired, StateTensor
from .dcp_plans import is_unfilled
from .sharded import BoxedTensor
from .whole import Blank

_BYTES_A_STEP = 2**20  # that the checksums read on average, while the script keeps a dict
_BYTES_A_TENSOR = 2**15  # are added for the cost of the call

_all: weakref.WeakSet[Edits] = weakref.WeakSet()
_late: set[Edits] = set()  # have found an edit that steps may have followed, and have yet to raise


class _Copy:
    """What a tensor was like when it was handed out. This keeps its memory, but not the tensor itself."""

    def __init__(self, tensor: Tensor, is_summed: bool) -> None:
        self.tensor, self.is_summed, self.storage = weakref.ref(tensor), is_summed, torch_private.storage_id(tensor)
        self._counter, self._version = torch_private.version_counter(tensor), tensor._version
        self.parts = _parts(tensor) if is_summed and type(tensor) in (Tensor, BoxedTensor) else []
        self._sums, self._users = [*map(sum_of, self.parts)], self.count_users()
        self._is_plain = type(tensor) is Tensor and bool(self.parts)
        self._has_base = tensor._base is not None and torch_private.storage_id(tensor._base) == self.storage

    def has_new_version(self) -> bool:
        return self._counter._version != self._version

    def has_new_sum(self) -> bool:
        """Of its old memory, which `tensor.data = other` leaves as it was."""
        return not any(is_capturing(part.device) for part in self.parts) and [*map(sum_of, self.parts)] != self._sums

    def moved_tensor(self) -> Tensor | None:
        """The tensor, if its `.data` has been assigned."""
        tensor = self.tensor() if self._is_plain else None
        return tensor if tensor is not None and tensor.data_ptr() != self.parts[0].data_ptr() else None

    def has_left_its_memory(self) -> bool:
        """The same question, while the tensor is being dropped and cannot be asked."""
        return self._is_plain and self.count_users() <= self._has_base

    def free(self) -> None:
        self.parts, self._sums = [], []

    def has_new_alias(self) -> bool:
        return self.count_users() > self._users

    def count_users(self) -> int:
        """The tensors on its memory, other than `parts`."""
        storages = {id(storage): storage for storage in map(Tensor.untyped_storage, self.parts)}
        return sum(map(torch_private.storage_users, storages.values())) - len(self.parts)


class Edits:
    """Of the state dicts of one optimizer. It keeps none of them alive."""

    def __init__(self) -> None:
        self.was_found = False
        self._copies: dict[int, _Copy] = {}  # by the id of the tensor
        self._dropped: list[_Copy] = []  # an alias, such as the tensor's `.data`, may outlive it and be written later
        self._steps = self._interval = 0  # since the checksums were compared; and from then until they are due
        _all.add(self)
        _hear_of_loads()

    @property
    def has_copies(self) -> bool:
        return bool(self._copies or self._dropped)

    def follow(self, values: Mapping[str, Any], own_keys: Iterable[str], copied: Iterable[str]) -> dict[str, Any]:
        """Returns an entry to hand out. The `copied` keys are those that are not views of the state."""
        _check_at_exit(os.getpid())
        tensors = {id(each): each for key in copied for each in (values[key], torch_private.local_tensor(values[key]))}
        is_blank = any(isinstance(each, Blank) for each in tensors.values())  # torch would not have that entry
        for key in tensors.keys() - self._copies.keys():  # a DTensor and its local part count their edits apart
            self._copies[key] = _Copy(tensors[key], is_summed=not is_blank)
            weakref.finalize(tensors[key], self._on_drop, key).atexit = False
        entry = dict.__new__(_Entry)
        dict.update(entry, values)
        entry.edits, entry.own_keys, entry.removed = self, () if is_blank else tuple(own_keys), {}
        weakref.finalize(entry, self._follow_moves, list(tensors)).atexit = False
        self._interval = 0
        return entry

    def before_step(self) -> bool:
        """Returns whether to refuse it."""
        if self.has_copies:
            self.look(with_sums=self._steps >= self._interval)
        self._steps += 1
        return self.report()

    def look(self, with_sums: bool = True) -> None:
        self._follow_moves(list(self._copies))
        dropped, self._dropped = self._dropped, []
        aliased = [copy for copy in dropped if copy.count_users()]
        self._dropped += aliased
        kept = [*self._copies.values(), *aliased]
        self.was_found |= any(map(_Copy.has_new_version, (*kept, *dropped)))
        for copy in {*dropped, *kept} if with_sums else {*dropped} - {*aliased}:
            self._compare_sums(copy)
        if with_sums:
            size = sum(part.nbytes + _BYTES_A_TENSOR for copy in kept for part in copy.parts)
            self._steps, self._interval = 0, size // _BYTES_A_STEP

    def report(self) -> bool:
        """Whether an edit has been found. If so, the caller raises."""
        if self.was_found:
            _late.discard(self)
        return self.was_found

    def forget(self) -> None:
        """Take the copies as they are now."""
        for key, copy in list(self._copies.items()):
            if (tensor := copy.tensor()) is not None:
                self._copies[key] = _Copy(tensor, copy.is_summed)
        self._dropped, self._steps, self._interval, self.was_found = [], 0, 0, False
        _late.discard(self)

    def let_go(self, storages: set[int]) -> None:
        if any(copy.storage in storages for copy in [*self._copies.values(), *self._dropped]):
            self.look()
            self._copies = {key: copy for key, copy in list(self._copies.items()) if copy.storage not in storages}
            self._dropped = [copy for copy in self._dropped if copy.storage not in storages]

    def look_at_exit(self) -> None:
        if self._steps > 1:
            self.look()

    def _compare_sums(self, copy: _Copy) -> None:
        if not copy.has_new_version() and copy.has_new_sum():
            self.was_found = True
            if self._steps > 1:  # the first came right after a comparison
                _late.add(self)

    def _follow_moves(self, keys: Iterable[int]) -> None:
        for key in keys:
            if (copy := self._copies.get(key)) is not None and (tensor := copy.moved_tensor()) is not None:
                is_edit = not is_unfilled(tensor) and _has_other_values(tensor, copy.parts[0])
                self.was_found |= is_edit or copy.has_new_version()
                self._compare_sums(copy)
                self._copies[key] = _Copy(tensor, copy.is_summed)

    def _on_drop(self, key: int) -> None:
        if (copy := self._copies.pop(key, None)) is not None:
            self.was_found |= copy.has_left_its_memory()
            if not copy.has_new_alias():
                self._compare_sums(copy)
                copy.free()
            self._dropped.append(copy)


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


def are_copies_out() -> bool:
    return any(edits.has_copies for edits in _all)


def leave_to(optimizer: Optimizer) -> None:
    """An optimizer keeps the tensors that are put into its state, as torch's load does, and updates them in place."""
    entries = (peek(optimizer.state, param) for group in optimizer.param_groups for param in group["params"])
    values = (value for entry in entries if isinstance(entry, dict) for value in dict.values(entry))
    taken = {torch_private.storage_id(value) for value in values if isinstance(value, Tensor)}
    for edits in list(_all):
        edits.let_go(taken)


@functools.cache
def _hear_of_loads() -> None:
    def load(run: Callable[[], None], self: Optimizer) -> None:
        run()
        if are_copies_out():
            leave_to(self)

    patches.wrap(Optimizer, "load_state_dict", load)


@functools.cache
def _check_at_exit(process: int) -> None:
    """A forked rank needs a call of its own."""
    call_at_exit(_fail_if_late)


def _fail_if_late() -> None:
    for edits in () if hasattr(sys, "last_value") else list(_all):  # after an error, a GPU may never answer
        edits.look_at_exit()
    if _late:
        exit_with(f"steps may have been taken after {Problem.EDITED_COPY.value}")
