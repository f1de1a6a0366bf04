"""This rank's moments, master weights and step counts, and their appearance as `optimizer.state`.

Note [Shown state]
------------------
The kernels work on `info.state`, through tables of addresses. `optimizer.state` shows the script other tensors on the
same memory; see Note [Saved is live] in tensors.py. The script may edit those in place, which needs nothing from us.
But it may also replace one, point its `.data` elsewhere, or resize its storage. Torch would go on with whatever the
entry then holds, so `adopt` makes that our memory, or copies it where it does not fit, and the tables are built again.
No step runs before that check. Either way the script's tensor object becomes the one that shows the state, so that it
stays current, as it would under torch. Other tensors on memory that was copied cannot, so they stop the next step.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._platform import torch_private
from .._platform.storage_views import has_memory, with_own_storage
from ..errors import Problem, Warnings
from ..steady import Guard, unbound
from .encoded import Encoded
from .formats import ENCODED_KEYS, StateFormat, Unrepresentable
from .memory import StateMemory
from .param_info import ParamInfo
from .shown import Refused, Shown, elements_of, find_repeated, hand_over, is_shaped, owned_values, presented, storage_of
from .table import Activity, Entry, Mirrors, Table, peek
from .tensors import Decoded

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

Fields = dict[str, Tensor | None]  # None stands for the value before the first step


class State:
    def __init__(self, infos: Sequence[ParamInfo], device: torch.device, fixed_addresses: bool, on_host: bool) -> None:
        """
        Args:
            fixed_addresses: A CUDA graph may use the state's memory, so a tensor that the script puts into
                `optimizer.state` is copied there.
            on_host: The moments and master weights stay in pinned host memory for the whole run.
        """
        self._infos = infos
        self._fixed_addresses = fixed_addresses
        self._stays_on_host = on_host
        self.memory = StateMemory(on_host)
        self._activity = Activity(self.memory.finish_copies)
        self._warnings = Warnings()
        self._mirrors = Mirrors()
        self._on_edit = weakref.WeakMethod(self._follow_memory)
        self._keys: dict[int, tuple[str, ...]] = {}  # of each row's values
        self._away: set[int] = set()  # rows with an encoded value that the script has moved off the device
        self._copied: dict[tuple[int, str], StorageWeakRef] = {}  # by row and key, the script's memory that did not fit
        self._earlier_edits = 0  # of tensors that have since been shown anew
        self._shown: dict[int, dict[str, Shown]] = {}  # by row and key
        self._seen: tuple[list[Tensor], list[tuple[int, int]], Guard] | None = None  # what `has_moved` compares with
        self.steps = torch.zeros(0, dtype=torch.float32, device=device)
        self.table = Table.empty(self._activity)  # this is `optimizer.state`
        self.launches: object = None  # the update's launches, which hold addresses; dropped when a tensor is replaced

    def grow(self) -> None:
        """Give new parameters a step count."""
        self.steps = torch.cat([self.steps, self.steps.new_zeros(len(self._infos) - len(self.steps))])
        for row, shown in self._shown.items():
            shown["step"].tensor.data = self._step_view(row)
            shown["step"] = Shown(shown["step"].tensor)
        self._seen = None

    def allocate(self, info: ParamInfo, moments: tuple[str, ...]) -> None:
        """Give a placed parameter exactly the tensors that it needs, and keep those that it has."""
        info.fields, self._keys[info.row] = info.formats.fields(moments), info.formats.value_keys(moments)
        existing, info.state = info.state, {}
        for key in info.fields:
            if key in existing:
                info.state[key] = existing[key]
            else:
                info.state[key] = self._new_field(info, key)
                _reset(info, key, info.state[key])
        self._show(info, peek(self.table, info.param))

    def unbind(self) -> None:
        """Free what only an update needs. The next one makes it again."""
        self.launches = None
        self.memory.release_staging()

    def switch_memory(self, others: Sequence[dict[str, Tensor]]) -> None:
        """Use the copies that `memory.copy_across` made as the state, and point `optimizer.state` at them."""
        self.launches = None
        self.memory.switch(self._infos, others)
        for info in self._infos:
            if info.is_placed:
                self._show(info, peek(self.table, info.param))

    def finish_copies_if_held(self) -> None:
        """Wait for offloaded state to reach the host, if the script holds tensors of it that it could read now."""
        if self._activity.was_read:
            self.memory.finish_copies()

    def is_blank(self) -> bool:
        """Whether all step counts and moments are zero."""
        return not self.steps.any() and all(map(_has_zero_moments, self._infos))

    def was_edited(self, table: Mapping[Tensor, Any]) -> bool:
        """Whether the script has made an edit that has not reached the state's memory by itself."""
        self._mirrors.pull()
        return self._activity.was_edited or table is not self.table

    def check_originals_are_gone(self) -> int:
        """Returns a problem's code if the script still uses memory that torch would update, and that we copied."""
        if not all(original.expired() for original in self._copied.values()):
            gc.collect()
        self._copied = {place: original for place, original in self._copied.items() if not original.expired()}
        return next((Problem.STILL_SHARED.code(row) for row, _ in self._copied), 0)

    def edits(self) -> tuple[int, list[int]]:
        """A value that changes when the script edits a moment or a master weight of `optimizer.state` in place.

        Torch does not count an edit through the `.data` of a whole tensor or a DTensor, so their bits are summed.
        """
        self.memory.finish_copies()
        fields = [
            field.view(_INTEGERS[field.itemsize])
            for info in self._infos
            for key, field in info.state.items()
            if is_shaped(info) and info.formats.holding(key).is_plain
        ]
        count = self._earlier_edits + sum(map(_edits, self._shown.values()))
        return count, [int(field.sum(dtype=field.dtype)) for field in fields]

    def has_moved(self) -> bool:
        """Whether a tensor that the script may hold has left the memory that the kernels were given."""
        if not self._activity.was_read:
            return False
        with torch_private.as_plain_tensors():
            if self._seen is not None:  # see Note [The steady path]
                tensors, extents, layouts_are_as_before = self._seen
                if _extents(tensors) == extents and layouts_are_as_before(*tensors):
                    return False
            shown = [each for entry in self._shown.values() for each in entry.values()]
            if any(each.has_left() for each in shown):
                return True
            tensors = [each.local for each in shown]
            self._seen = tensors, _extents(tensors), torch_private.layout_check(tensors) if tensors else unbound
            return False

    def expect_moves(self) -> None:
        """Check the tensors' addresses before each step from now on, since the script has been handed them."""
        self._activity.was_read = True
        self.memory.finish_copies()

    def adopt(self, table: Mapping[Any, Any], from_script: bool = False) -> int:
        """Take over what the script left in `optimizer.state`, where a missing entry resets.

        `from_script` is false if we built the table, as from a checkpoint. Returns a problem's code, in which case
        nothing has changed.
        """
        self.memory.finish_copies()
        entries = [(info, peek(table, info.param)) for info in self._infos if info.is_placed]
        earlier = self.table
        if from_script and table is not earlier:  # the script may put the earlier one back
            is_ours = isinstance(table, Table) and table.activity is self._activity
            self.table = table if isinstance(table, Table) and is_ours else Table.empty(self._activity)
        if problem := self._adopt(entries, from_script):
            self.table = earlier
            return problem
        if self.table is not earlier:
            self._mirrors.note("table", table, self.table)
        if table is not self.table:
            for key in [key for key in dict.keys(self.table) if not isinstance(key, Tensor)]:
                dict.__delitem__(self.table, key)
            dict.update(self.table, {key: value for key, value in table.items() if not isinstance(key, Tensor)})
        self._mirrors.push()
        self._activity.was_edited = False
        return 0

    def _adopt(self, entries: Sequence[tuple[ParamInfo, Mapping[str, Any]]], from_script: bool) -> int:
        with torch.inference_mode(False), torch.no_grad():
            # Every value is read before any memory is written, since entries may have been swapped.
            fields = []
            for info, entry in entries:
                try:
                    fields.append(self._fields(info, entry))
                except Refused as refusal:
                    return refusal.args[0].code(info.row)
                except Unrepresentable:
                    return Problem.BAD_CODES.code(info.row)
            if (row := find_repeated(entries)) is not None:
                return Problem.REPEATED_STATE.code(row)
            counts = [(info.row, self._count(info, entry)) for info, entry in entries]
            if from_script:
                for info, entry in entries:
                    self._detach_removed(info, entry)
            own = {storage_of(field) for info, _ in entries for field in info.state.values()}
            for (info, _), new in zip(entries, fields, strict=True):
                self._install(info, new)
            for row, count in counts:
                if count is not None:
                    self.steps[row] = count
            claimed = {id(entry[key]) for info, entry in entries for key in entry if self._stayed(info, entry, key)}
            for info, entry in entries:
                ours = self._show(info, entry, claimed)
                if from_script and ours is not entry:
                    self._mirrors.note(info.row, entry, ours)
            self._copied = {place: each for place, each in self._copied.items() if from_script and each not in own}
        return 0

    def _stayed(self, info: ParamInfo, entry: Mapping[str, Any], key: str) -> bool:
        """Whether the entry still has the tensor object that we put there."""
        shown = self._shown.get(info.row, {}).get(key)
        return shown is not None and entry.get(key) is shown.tensor

    def _by_format(self, info: ParamInfo) -> Iterator[tuple[StateFormat, list[str], list[str]]]:
        """Each format that stores anything, with the keys of its values and those of its fields."""
        for format in info.formats:
            if keys := [key for key in self._keys[info.row] if info.formats.holding(key) is format]:
                yield format, keys, [key for key in info.fields if info.formats.holding(key) is format]

    def _is_direct(self, info: ParamInfo, format: StateFormat) -> bool:
        """Whether the script sees the format's memory itself. A DTensor could not be kept on the host."""
        return format.is_plain and not (self._stays_on_host and is_shaped(info) and info.is_dtensor)

    def _detach_removed(self, info: ParamInfo, entry: Mapping[str, Any]) -> None:
        """Give a copy to each tensor that the script has removed from the entry, if we keep writing its memory."""
        for key, shown in self._shown[info.row].items():
            if entry.get(key) is not shown.tensor and (key == "step" or self._fixed_addresses) and not shown.has_left():
                shown.local.data = shown.local.clone()

    def _fields(self, info: ParamInfo, entry: Mapping[str, Any]) -> Fields:
        """Tensors that hold the entry's values. They are the entry's own memory, if that fits."""
        if any(key in entry for key in ENCODED_KEYS):
            raise Refused(Problem.BAD_STATE)
        fields: Fields = {}
        for format, keys, names in self._by_format(info):
            given = [key for key in keys if key in entry]
            if self._is_direct(info, format) or not given:
                fields |= dict.fromkeys(names)
                fields |= {key: self._usable(info, key, owned_values(info, entry[key])) for key in given}
            elif all(self._stayed(info, entry, key) and not self._shown[info.row][key].has_left() for key in keys):
                fields |= {name: info.state[name] for name in names}
            else:
                new = {name: self._new_field(info, name) for name in names}
                for name, field in new.items():
                    _reset(info, name, field)
                Encoded(info, format, new).write({key: owned_values(info, entry[key]) for key in given})
                fields |= new
        return fields

    def _usable(self, info: ParamInfo, key: str, flat: Tensor) -> Tensor:
        fits = flat.dtype == info.fields[key].dtype and flat.is_contiguous() and self.memory.can_keep(flat, info.device)
        is_moving = self._fixed_addresses and key in info.state and info.state[key].data_ptr() != flat.data_ptr()
        return self._new_field(info, key).copy_(flat) if not fits or is_moving or flat.is_inference() else flat

    def _count(self, info: ParamInfo, entry: Mapping[str, Any]) -> Tensor | float | None:
        """The entry's step count, or None if it is ours, untouched."""
        step, shown = entry.get("step", 0), self._shown[info.row]["step"]
        if step is shown.tensor and not shown.has_left():
            return None
        return step.clone() if isinstance(step, Tensor) else step

    def _install(self, info: ParamInfo, fields: Fields) -> None:
        shown = self._shown[info.row]
        for key, new in fields.items():
            is_in_place = key in shown and not shown[key].has_left()
            is_kept = key in info.state and has_memory(info.state[key])
            is_same = is_kept and new is not None and new.data_ptr() == info.state[key].data_ptr()
            if not is_in_place:
                self.launches = None
            if not (is_kept and (self._fixed_addresses or is_same)):
                self.launches = self._seen = None
                info.state.pop(key, None)  # frees it first
                if new is None:
                    shown.pop(key, None)
                info.state[key] = self._new_field(info, key) if new is None else new
            if new is None:
                _reset(info, key, info.state[key])
            elif new.data_ptr() != info.state[key].data_ptr():
                info.state[key].copy_(new)

    def _show(self, info: ParamInfo, previous: Mapping[str, Any], claimed: set[int] | None = None) -> Entry:
        """Make the parameter's entry show its tensors, beside what the script has put there.

        `claimed` are the ids of the script's tensors that already show another value. Without it, none is taken over.
        """
        self._earlier_edits += _edits(self._shown.get(info.row, {}))
        shown = {}
        for key, tensor in self._for_the_script(info):
            given, original = previous.get(key), None
            has_stayed = self._stayed(info, previous, key)
            if not has_stayed or self._shown[info.row][key].has_left():
                self._copied.pop((info.row, key), None)
            if has_stayed:
                tensor, original = hand_over(given, tensor)
            elif claimed is not None and isinstance(given, Tensor) and id(given) not in claimed:
                claimed.add(id(given))
                tensor, original = hand_over(given, tensor)
            if original is not None and claimed is not None:
                self._copied[info.row, key] = original
            shown[key] = Shown(tensor)
        is_ours = isinstance(previous, Entry) and previous.activity is self._activity  # the script may hold this dict
        entry = previous if isinstance(previous, Entry) and is_ours else Entry.empty(self._activity)
        items = {key: value for key, value in previous.items() if key not in info.own_keys}
        items |= {key: each.tensor for key, each in shown.items()}
        for key in entry.keys() - items.keys():  # not `clear`, since the script may be iterating over it
            dict.__delitem__(entry, key)
        dict.update(entry, items)
        entry.watch(self._on_edit, info.row)
        dict.__setitem__(self.table, info.param, entry)
        self._shown[info.row], self._seen = shown, None
        return entry

    def _for_the_script(self, info: ParamInfo) -> Iterator[tuple[str, Tensor]]:
        yield "step", self._step_view(info.row)
        staying = {"staying": self._warnings} if self._stays_on_host else {}
        shape, elements = (info.param.shape, None) if is_shaped(info) else ((info.owned,), elements_of(info))
        for format, keys, names in self._by_format(info):
            if self._is_direct(info, format):
                yield from ((key, presented(info, info.state[key], **staying)) for key in keys)
                continue
            encoded = Encoded(info, format, {name: info.state[name] for name in names})
            for key in keys:
                read = functools.partial(_read, info, encoded, key)
                write = functools.partial(_write, info, encoded, key)
                attributes = {"read": read, "write": write, "elements": elements, **staying}
                yield key, Decoded.like(shape, format.value_dtype, encoded.device, **attributes)

    def _new_field(self, info: ParamInfo, key: str) -> Tensor:
        return self.memory.empty(_length(info, key), info.fields[key].dtype, info.device)

    def _step_view(self, row: int) -> Tensor:
        """A view with its own storage object, so that resizing it cannot affect the tensor of all step counts."""
        return with_own_storage(self.steps[row : row + 1]).view(())

    def _follow_memory(self, row: int, entry: Entry) -> None:
        """Free what the script has just replaced, as when it moves the state to the CPU to make room.

        Values that it moves are decoded and so larger. They are encoded again as soon as it has brought them back.
        """
        info, shown = self._infos[row], self._shown[row]
        if peek(self.table, info.param) is not entry or self._fixed_addresses:
            return
        for format, keys, names in self._by_format(info):
            replaced = [key for key in keys if not self._stayed(info, entry, key)]
            if not self._is_direct(info, format):  # its values share their fields
                replaced = keys + names if replaced == keys else []
            for key in replaced:
                info.state.pop(key, None)
                shown.pop(key, None)
                self.launches = self._seen = None
        values = [entry.get(key) for key in self._keys[row]]
        if self.memory.on_host or not all(isinstance(value, Tensor) for value in values):
            return
        if any(torch_private.local_tensor(value).device != info.device for value in values):
            if not all(format.is_plain for format, _, _ in self._by_format(info)):
                self._away.add(row)
        elif row in self._away:
            self._away.remove(row)
            self._adopt([(info, entry)], from_script=True)  # the next step reports any problem


def _edits(shown: Mapping[str, Shown]) -> int:
    return sum(each.edits() for key, each in shown.items() if key != "step")


def _read(info: ParamInfo, encoded: Encoded, key: str) -> Tensor:
    return presented(info, encoded.read(key))


def _write(info: ParamInfo, encoded: Encoded, key: str, value: Tensor) -> None:
    encoded.write({key: owned_values(info, value)})


def _has_zero_moments(info: ParamInfo) -> bool:
    format = info.formats.moments
    return format.is_zero({key: field for key, field in info.state.items() if info.formats.holding(key) is format})


def _extents(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.untyped_storage().nbytes()) for tensor in tensors]


def _length(info: ParamInfo, key: str) -> int:
    return sum(info.field_lengths(info.fields[key]))


def _reset(info: ParamInfo, key: str, field: Tensor) -> None:
    info.formats.holding(key).reset(key, field, lambda: info.owned_part(info.flatten(info.data.detach()), field.device))
