"""This rank's moments, master weights and step counts, and their appearance as `optimizer.state`.

Note [Shown state]
------------------
The kernels work on `info.state`, through tables of addresses. `optimizer.state` shows the script other tensors on the
same memory. The script may edit those in place, which needs nothing from us. But it may also replace one, point its
`.data` elsewhere, or resize its storage. Torch would go on with whatever the entry then holds, so `adopt` makes that
our tensor, or copies it where it does not fit, and the tables are built again. No step runs before that check.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.storage_views import has_memory, with_own_storage
from ..errors import Problem, Warnings
from ..steady import Guard, unbound
from .memory import StateMemory
from .param_info import ParamInfo
from .table import Activity, Entry, Originals, Table, peek
from .tensors import StatePart, StayingPart, StayingWhole


class _Shown:
    """A tensor of `optimizer.state`, and where it lay when it was put there."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._place = self._find()

    def has_left(self) -> bool:
        return self._find() != self._place or not has_memory(self.tensor)

    def _find(self) -> object:
        return self.tensor.data_ptr(), self.tensor.dtype, self.tensor.shape, self.tensor.stride()


class State:
    def __init__(
        self, infos: Sequence[ParamInfo], device: torch.device, shaped: bool, fixed_addresses: bool, on_host: bool
    ) -> None:
        """
        Args:
            shaped: This rank has the whole of each parameter, so `optimizer.state` shows moments in its shape.
            fixed_addresses: A CUDA graph may use the state's memory, so a tensor that the script puts into
                `optimizer.state` is copied there.
            on_host: The moments and master weights stay in pinned host memory for the whole run.
        """
        self._infos = infos
        self._shaped = shaped
        self._fixed_addresses = fixed_addresses
        self._stays_on_host = on_host
        self.memory = StateMemory(on_host)
        self._activity = Activity(self.memory.finish_copies)
        self._warnings = Warnings()
        self._originals = Originals(self._warnings)
        self._on_edit = weakref.WeakMethod(self._free_replaced)
        self._shown: dict[int, dict[str, _Shown]] = {}  # by row and key
        self._seen: tuple[list[Tensor], list[tuple[int, int]], Guard] | None = None  # what `has_moved` compares with
        self.steps = torch.zeros(0, dtype=torch.float32, device=device)
        self.table = Table(self._activity)  # this is `optimizer.state`
        self.launches: object = None  # the update's launches, which hold addresses; dropped when a tensor is replaced

    def grow(self) -> None:
        """Give new parameters a step count."""
        self.steps = torch.cat([self.steps, self.steps.new_zeros(len(self._infos) - len(self.steps))])
        for row, shown in self._shown.items():
            shown["step"].tensor.data = self._step_view(row)
            shown["step"] = _Shown(shown["step"].tensor)
        self._seen = None

    def allocate(self, info: ParamInfo, moments: tuple[str, ...]) -> None:
        """Give a placed parameter exactly the tensors that it needs, and keep those that it has."""
        info.fields = info.formats.fields(moments)
        existing, info.state = info.state, {}
        for key in info.fields:
            if key in existing:
                info.state[key] = existing[key]
            else:
                info.state[key] = self._new_field(info, key)
                _reset(info, key)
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
        """Whether the script has changed the dicts, as opposed to the tensors in them."""
        self._originals.pull()
        return self._activity.was_edited or table is not self.table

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
            tensors = [each.tensor for each in shown]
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
        with torch_private.as_plain_tensors(), torch.inference_mode(False), torch.no_grad():
            for info, entry in entries:
                if not info.can_adopt(entry):
                    return Problem.BAD_CODES.code(info.row)
                if any(key in entry and not _fits(info, key, entry[key]) for key in info.fields):
                    return Problem.BAD_STATE.code(info.row)
                if not all(has_memory(torch_private.local_tensor(entry[key])) for key in info.fields if key in entry):
                    return Problem.FREED.code(info.row)
            if from_script:
                for info, entry in entries:
                    self._detach_removed(info, entry)
                if table is not self.table:  # the script may put the earlier one back
                    is_ours = isinstance(table, Table) and table.activity is self._activity
                    self.table = table if isinstance(table, Table) and is_ours else Table(self._activity)
                    self._originals.note("table", table, self.table)
            # Every value is read before any memory is written, since entries may have been swapped or shared.
            taken: set[tuple[torch.device, int]] = set()
            fields = [{key: self._field(info, key, entry, taken) for key in info.fields} for info, entry in entries]
            counts = [(info.row, self._count(info, entry)) for info, entry in entries]
            for (info, _), new in zip(entries, fields, strict=True):
                self._install(info, new)
            for row, count in counts:
                if count is not None:
                    self.steps[row] = count
            counters: set[int] = set()
            for info, entry in entries:
                if from_script:
                    self._show_in_scripts_entry(info, entry, counters)
                else:
                    self._show(info, entry)
        if table is not self.table:
            for key in [key for key in dict.keys(self.table) if not isinstance(key, Tensor)]:
                dict.__delitem__(self.table, key)
            dict.update(self.table, {key: value for key, value in table.items() if not isinstance(key, Tensor)})
        self._originals.push()
        self._activity.was_edited = False
        return 0

    def _detach_removed(self, info: ParamInfo, entry: Mapping[str, Any]) -> None:
        """Give a copy to each tensor that the script has removed from the entry, if we keep writing its memory."""
        for key, shown in self._shown[info.row].items():
            if entry.get(key) is not shown.tensor and (key == "step" or self._fixed_addresses) and not shown.has_left():
                shown.tensor.data = shown.tensor.clone()

    def _show_in_scripts_entry(self, info: ParamInfo, entry: Mapping[str, Any], counters: set[int]) -> None:
        """As `_show`, for an entry that the script may hold. `counters` are the ids of the step counts so far."""
        earlier, step, view = self._shown[info.row], entry.get("step"), self._step_view(info.row)
        given = {key: value for key, value in entry.items() if key not in earlier or value is not earlier[key].tensor}
        if "step" in given and type(step) is Tensor and id(step) not in counters and _can_point_at(step, view):
            step.data = view
        counters.add(id(step))
        self._show(info, entry)
        if (ours := peek(self.table, info.param)) is not entry:
            self._originals.note(info.row, entry, ours)
        for key in given.keys() & self._shown[info.row].keys():
            shown = self._shown[info.row][key].tensor
            is_live = type(given[key]) is Tensor and given[key].data_ptr() == shown.data_ptr()
            self._originals.note((info.row, key), shown if is_live else given[key], shown, info.label)

    def _field(
        self, info: ParamInfo, key: str, entry: Mapping[str, Any], taken: set[tuple[torch.device, int]]
    ) -> Tensor | None:
        """A flat tensor with the entry's value: its own memory, if that fits and is not among those `taken`."""
        if key not in entry:
            return None
        value, field = torch_private.local_tensor(entry[key]).detach(), info.fields[key]
        value = info.owned_entries(field, value)
        if value.shape == (_length(info, key),):
            flat = value
        else:
            flat = info.flatten(value) if info.owned == info.numel else info.owned_part(info.flatten(value))
        memory = flat.device, flat.data_ptr()
        is_usable = flat.dtype == field.dtype and flat.is_contiguous() and self.memory.can_keep(flat, info.device)
        is_moving = self._fixed_addresses and key in info.state and info.state[key].data_ptr() != flat.data_ptr()
        if not is_usable or memory in taken or is_moving or flat.is_inference():
            return self._new_field(info, key).copy_(flat)
        taken.add(memory)
        return flat

    def _count(self, info: ParamInfo, entry: Mapping[str, Any]) -> Tensor | float | None:
        """The entry's step count, or None if it is ours, untouched."""
        step, shown = entry.get("step", 0), self._shown[info.row]["step"]
        if step is shown.tensor and not shown.has_left():
            return None
        return step.clone() if isinstance(step, Tensor) else step

    def _install(self, info: ParamInfo, fields: Mapping[str, Tensor | None]) -> None:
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
                _reset(info, key)
            elif new.data_ptr() != info.state[key].data_ptr():
                info.state[key].copy_(new)

    def _show(self, info: ParamInfo, previous: Mapping[str, Any]) -> None:
        """Make the parameter's entry show its tensors, beside what the script has put there."""
        earlier, shown = self._shown.get(info.row, {}), {}
        views = {"step": self._step_view(info.row)}
        for key, flat in info.state.items():
            views[key] = info.unflatten(flat) if self._shaped and not info.fields[key].length else flat.detach()
        with torch_private.as_plain_tensors():
            for key, view in views.items():  # the script may hold what is there, and edit or move it again
                given = previous.get(key)
                if key in earlier and given is earlier[key].tensor:
                    earlier[key].tensor.data = view
                    view = earlier[key].tensor
                elif isinstance(given, Tensor) and _is_same_view(given, view) and given is not info.state.get(key):
                    view = given
                else:
                    view = self._for_the_script(key, view)
                shown[key] = _Shown(view)
        extras = {key: value for key, value in previous.items() if key not in info.own_keys}
        is_ours = isinstance(previous, Entry) and previous.activity is self._activity  # the script may hold this dict
        entry = previous if isinstance(previous, Entry) and is_ours else Entry(self._activity)
        dict.clear(entry)
        dict.update(entry, extras | {key: each.tensor for key, each in shown.items()})
        entry.watch(self._on_edit, info.row)
        dict.__setitem__(self.table, info.param, entry)
        self._shown[info.row], self._seen = shown, None

    def _for_the_script(self, key: str, view: Tensor) -> Tensor:
        """A tensor on the memory of `view`. It is no view, which would keep that memory after its `.data` has moved."""
        tensor = view.new_empty(0)
        if key != "step" and self._stays_on_host:
            tensor = (StayingWhole if self._shaped else StayingPart).of(tensor, self._warnings)
        elif key != "step" and not self._shaped:
            tensor = StatePart.of(tensor, self._warnings)
        tensor.data = view
        return tensor

    def _new_field(self, info: ParamInfo, key: str) -> Tensor:
        return self.memory.empty(_length(info, key), info.fields[key].dtype, info.device)

    def _step_view(self, row: int) -> Tensor:
        """A view with its own storage object, so that resizing it cannot affect the tensor of all step counts."""
        return with_own_storage(self.steps[row : row + 1]).view(())

    def _free_replaced(self, row: int, entry: Entry) -> None:
        """Free the tensors that the script has just replaced, as when it moves the state to the CPU to make room."""
        info, shown = self._infos[row], self._shown[row]
        if peek(self.table, info.param) is entry and not self._fixed_addresses:
            for key in [key for key in info.state if entry.get(key) is not shown[key].tensor]:
                del info.state[key], shown[key]
                self.launches = self._seen = None


def _has_zero_moments(info: ParamInfo) -> bool:
    format = info.formats.moments
    return format.is_zero({key: field for key, field in info.state.items() if info.formats.holding(key) is format})


def _extents(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.untyped_storage().nbytes()) for tensor in tensors]


def _can_point_at(tensor: Tensor, view: Tensor) -> bool:
    alike = (tensor.dtype, tensor.shape, tensor.device) == (view.dtype, view.shape, view.device)
    return alike and not (tensor.requires_grad or tensor.is_inference())


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.shape, first.stride()) == (second.dtype, second.shape, second.stride())
    return alike and not torch_private.is_dtensor(first) and first.data_ptr() == second.data_ptr()


def _length(info: ParamInfo, key: str) -> int:
    return sum(info.field_lengths(info.fields[key]))


def _reset(info: ParamInfo, key: str) -> None:
    field = info.state[key]
    info.formats.holding(key).reset(key, field, lambda: info.owned_part(info.flatten(info.data.detach()), field.device))


def _fits(info: ParamInfo, key: str, value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    shape = info.owned_entries(info.fields[key], torch_private.local_tensor(value)).shape
    return shape == (_length(info, key),) or (not info.fields[key].length and shape == info.shape)
