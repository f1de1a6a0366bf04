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

from torch import Tensor
from torch.optim import Optimizer

from .._platform import patches, torch_private
from ..errors import Problem, call_at_exit, exit_with
from ..state.table import Reporting, peek
from .dcp_plans import is_unfilled
from .traces import Kind, Trace, has_other_values, tensors_in
from .whole import Blank

_BYTES_A_STEP = 2**20  # that the checksums read on average, while the script keeps a dict
_BYTES_A_TENSOR = 2**16  # are added for the cost of the call

_all: weakref.WeakSet[Edits] = weakref.WeakSet()
_late: set[Edits] = set()  # have found an edit that steps may have followed, and have yet to raise


class Edits:
    """Of the state dicts of one optimizer. It keeps none of them alive."""

    def __init__(self) -> None:
        self.was_found = False
        self._traces: dict[int, Trace] = {}  # by the id of the tensor
        self._dropped: list[Trace] = []  # an alias, such as the tensor's `.data`, may outlive it and be written later
        self._steps = self._interval = 0  # since the checksums were compared; and from then until they are due
        _all.add(self)
        _hear_of_loads()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then this module's names may be gone
            self.look_if_behind()

    @property
    def has_tensors(self) -> bool:
        return bool(self._traces or self._dropped)

    def follow(self, values: Mapping[str, Any], own_keys: Collection[str], copied: Collection[str]) -> dict[str, Any]:
        """Returns an entry to hand out. The `copied` keys are those that are not views of the state."""
        _check_at_exit(os.getpid())
        is_blank, keys = any(isinstance(values[key], Blank) for key in copied), []
        for name in own_keys:
            kind = Kind.BLANK if is_blank else Kind.COPY if name in copied else Kind.VIEW
            # A DTensor and its local part count their edits apart.
            for tensor in (values[name], torch_private.local_tensor(values[name])):
                if id(tensor) not in self._traces and (kind is not Kind.VIEW or type(values[name]) is Tensor):
                    self._traces[id(tensor)] = Trace(tensor, kind)
                    weakref.finalize(tensor, self._on_drop, id(tensor)).atexit = False
                keys.append(id(tensor))
        entry = dict.__new__(_Entry)
        dict.update(entry, values)
        entry.edits, entry.own_keys, entry.removed = self, () if is_blank else tuple(own_keys), {}
        weakref.finalize(entry, self._follow_moves, keys).atexit = False
        self._interval = 0
        return entry

    def before_step(self) -> bool:
        """Returns whether to refuse it."""
        if self.has_tensors:
            self.look(with_sums=self._steps >= self._interval)
        self._steps += 1
        return self.report()

    def look(self, with_sums: bool = True) -> None:
        dropped, self._dropped = self._dropped, []
        for trace in dropped:
            if trace.count_users():
                self._dropped.append(trace)
            else:
                self._compare(trace)
        if with_sums:
            self._follow_moves(list(self._traces))
            for trace in (traces := self._all_traces()):
                self._compare(trace)
            size = sum(part.nbytes + _BYTES_A_TENSOR for trace in traces for part, _ in trace.sums)
            self._steps, self._interval = 0, size // _BYTES_A_STEP
        elif any(map(Trace.has_new_version, self._all_traces())):
            self.was_found = True

    def look_if_behind(self) -> None:
        """For the end of the script. After an error, a GPU may never answer."""
        if self._is_behind and not hasattr(sys, "last_value"):
            self.look()

    def report(self) -> bool:
        """Whether an edit has been found. If so, the caller raises."""
        if self.was_found:
            _late.discard(self)
        return self.was_found

    def forget(self, loaded: object) -> None:
        """A load replaces the state. An edit of another dict is still reported if steps may have followed it."""
        storages = _storages_of(tensors_in(loaded)) if self.has_tensors else ()
        for trace in self._all_traces() if self._is_behind else ():
            if trace.storage not in storages:
                self._compare(trace)
        for key, trace in list(self._traces.items()):
            if (tensor := trace.tensor()) is not None:
                self._traces[key] = Trace(tensor, trace.kind)
        self._dropped, self._steps, self._interval, self.was_found = [], 0, 0, self in _late

    def let_go(self, storages: Collection[int]) -> None:
        if any(trace.storage in storages for trace in self._all_traces()):
            self.look()
            for key, trace in list(self._traces.items()):
                if trace.storage in storages:
                    self._traces.pop(key, None)
            self._dropped = [trace for trace in self._dropped if trace.storage not in storages]

    @property
    def _is_behind(self) -> bool:
        """Whether a step has been taken without the checksums. The first of `_steps` came right after them."""
        return self._steps > 1

    def _all_traces(self) -> list[Trace]:
        return [*self._traces.values(), *self._dropped]

    def _compare(self, trace: Trace) -> None:
        if trace.has_new_version():
            self.was_found = True
        elif trace.has_new_sum():
            self._note_hidden_edit()

    def _note_hidden_edit(self) -> None:
        self.was_found = True
        if self._is_behind:
            _late.add(self)

    def _follow_moves(self, keys: Iterable[int]) -> None:
        for key in keys:
            if (trace := self._traces.get(key)) is not None and (moved := trace.moved()) is not None:
                if not is_unfilled(moved[0]) and has_other_values(*moved):
                    self._note_hidden_edit()
                self._compare(trace)
                self._traces[key] = Trace(moved[0], trace.kind)

    def _on_drop(self, key: int) -> None:
        if (trace := self._traces.pop(key, None)) is not None:
            if trace.has_left_its_memory():
                self._note_hidden_edit()
            if not trace.has_new_alias():
                self._compare(trace)
                trace.free()
            self._dropped.append(trace)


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
        if is_emptied or any(has_other_values(self.get(key), value) for key, value in before.items()):
            self.edits.was_found = True
        return result


def are_tensors_out() -> bool:
    return any(edits.has_tensors for edits in _all)


def leave_to(optimizer: Optimizer) -> None:
    """An optimizer keeps the tensors that are put into its state, as torch's load does, and updates them in place."""
    entries = (peek(optimizer.state, param) for group in optimizer.param_groups for param in group["params"])
    taken = _storages_of(value for entry in entries if isinstance(entry, dict) for value in dict.values(entry))
    for edits in list(_all):
        edits.let_go(taken)


def _storages_of(values: Iterable[object]) -> set[int]:
    return {torch_private.storage_id(value) for value in values if isinstance(value, Tensor)}


@functools.cache
def _hear_of_loads() -> None:
    def load(run: Callable[[], None], self: Optimizer) -> None:
        run()
        if are_tensors_out():
            leave_to(self)

    patches.wrap(Optimizer, "load_state_dict", load)


@functools.cache
def _check_at_exit(process: int) -> None:
    """A forked rank needs a call of its own."""
    call_at_exit(_fail_if_late)


def _fail_if_late() -> None:
    for edits in list(_all):
        edits.look_if_behind()
    if _late:
        exit_with(f"steps may have been taken after {Problem.EDITED_COPY.value}")
