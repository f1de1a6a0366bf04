"""Notices when a script edits a state dict and does not load it.

The entries of torch's state dict are the live ones, so such an edit changes the training. Ours are new dicts, and their
tensors may be copies. The edit cannot reach the state, and must not be lost in silence.

A write shows in a tensor's version, even once the tensor is gone. Each entry reports values that are replaced in it.
Nothing here keeps a dict alive.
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
from ..state.tensors import Expired, StateTensor, Unmarked
from .sharded import BoxedTensor
from .whole import Blank

_all: weakref.WeakSet[Edits] = weakref.WeakSet()
_checks: list[Callable[[], object]] = []  # see `_check_by_sum`


class Edits:
    """Of the state dicts of one optimizer."""

    def __init__(self) -> None:
        self.was_found = False
        self._copies: list[weakref.ref[Tensor]] = []
        self._counters: list[Tensor] = []  # for each copy, a tensor without memory that has its version
        self._versions: list[int] = []
        _all.add(self)

    def follow(self, values: Mapping[str, Any], own_keys: Iterable[str], copied: Iterable[str]) -> dict[str, Any]:
        """Returns an entry to hand out. The `copied` keys are those that are not views of the state."""
        _hear_of_loads()
        for copy in map(values.__getitem__, copied):
            if type(copy) is Tensor:
                copy.__class__ = _Copy
            elif torch_private.is_dtensor(copy):
                _check_by_sum(copy, torch_private.local_tensor(copy))
            self._count_versions([copy])
        entry = dict.__new__(_Entry)
        dict.update(entry, values)
        # A blank stands for an entry that torch does not have yet.
        is_blank = any(isinstance(value, Blank) for value in values.values())
        entry.edits, entry.own_keys, entry.removed = self, () if is_blank else tuple(own_keys), {}
        return entry

    def were_made(self) -> bool:
        _run_checks()
        self.was_found = self.was_found or [counter._version for counter in self._counters] != self._versions
        if any(reference() is None for reference in self._copies):
            self._count_afresh()
        return self.was_found

    def forget(self) -> None:
        _run_checks()
        self._count_afresh()
        self.was_found = False

    def let_go(self, taken: Collection[int]) -> None:
        """Another optimizer has taken these tensors, by id, for its own state."""
        if any(id(reference()) in taken for reference in self._copies):
            self.were_made()
            self._count_afresh(taken)

    def _count_versions(self, copies: Iterable[Tensor]) -> None:
        for copy in _with_local_parts(copies).values():
            self._copies.append(weakref.ref(copy))
            self._counters.append(torch_private.version_counter(copy))
            self._versions.append(copy._version)

    def _count_afresh(self, left_out: Collection[int] = ()) -> None:
        alive = [copy for reference in self._copies if (copy := reference()) is not None]
        self._copies, self._counters, self._versions = [], [], []
        self._count_versions(copy for copy in alive if id(copy) not in left_out)


class _Copy(Unmarked):
    """Closes the two ways to write a tensor that do not show in its version."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if _has_other_values(value, self):
            torch.autograd.graph.increment_version(self)
        torch_private.set_data(self, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.detach().numpy(force=force)
        _check_by_sum(array, self)
        return array

    def __format__(self, format_spec: str) -> str:
        return format(self.detach(), format_spec)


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


def _check_by_sum(writer: object, tensor: Tensor) -> None:
    """For an array or a DTensor, whose writes do not all count. It looks once: at a step, or when `writer` is gone."""

    def compare(alias: Tensor, before: int) -> None:
        if sum_of(alias) != before:
            torch.autograd.graph.increment_version(alias)

    _checks.append(check := weakref.finalize(writer, compare, tensor.detach(), sum_of(tensor)))
    check.atexit = False


def _run_checks() -> None:
    while _checks:
        _checks.pop()()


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
    for tensor in taken.values():
        if type(tensor) is _Copy:
            tensor.__class__ = Tensor  # type: ignore[assignment]
