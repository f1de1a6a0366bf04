"""This rank's moments, master weights and step counts, and their appearance as `optimizer.state`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm.agreement import Problem
from ..kernels import Master
from ..kernels.precision import scale_blocks
from .layout import Fragment
from .param_info import Slot

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MASTER_KEYS = {Master.COPY: "master_param", Master.REMAINDER: "param_remainder"}
SCALES = "moment_scales"


class _Edits:
    seen = False


class _Watched(dict[Any, Any]):
    """A dict that notes changes, so that a step need not search thousands of entries for them."""

    def __init__(self, edits: _Edits, items: Mapping[Any, Any]) -> None:
        super().__init__(items)
        self.edits = edits

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Table(_Watched):
    def __missing__(self, param: Tensor) -> dict[str, Any]:
        if not isinstance(param, Tensor):
            raise KeyError(f"optimizer.state is keyed by parameter, not by {param!r}; try state[param][{param!r}]")
        entry = _Watched(self.edits, {})
        dict.__setitem__(self, param, entry)
        return entry

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))


def _noting(name: str) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        self.edits.seen = True
        return getattr(dict, name)(self, *args, **kwargs)

    return method


for _name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(_Watched, _name, _noting(_name))


class State:
    def __init__(self, slots: Sequence[Slot], device: torch.device, shaped: bool) -> None:
        """With `shaped`, every parameter has one owner, and its moments appear in its own shape."""
        self._slots = slots
        self._shaped = shaped
        self._edits = _Edits()
        self.steps = torch.zeros(0, dtype=torch.float32, device=device)
        self.table: dict[Tensor, dict[str, Any]] = _Table(self._edits, {})  # this is `optimizer.state`

    def grow(self) -> None:
        """Give new slots a step count."""
        self.steps = torch.cat([self.steps, self.steps.new_zeros(len(self._slots) - len(self.steps))])
        for slot in self._slots:
            entry = self.table.get(slot.param)
            if entry and "step" in entry:
                dict.__setitem__(entry, "step", self.steps[slot.row])

    def allocate(self, slot: Slot, amsgrad: bool) -> None:
        """Give a placed slot exactly the tensors that it needs, and keep those that it has."""
        precision, owned = slot.precision, slot.owned
        wanted = dict.fromkeys(MOMENTS[: 2 + amsgrad], (owned, precision.state))
        if precision.master != Master.NONE:
            wanted[MASTER_KEYS[precision.master]] = (
                owned,
                torch.int16 if precision.master == Master.REMAINDER else torch.float32,
            )
        if precision.scaled:
            wanted[SCALES] = sum(len(MOMENTS) * scale_blocks(part.numel) for part in slot.fragments), torch.float32
        existing, slot.state = slot.state, {}
        for key, (numel, dtype) in wanted.items():
            if key in existing:
                slot.state[key] = existing[key]
            else:
                slot.state[key] = torch.empty(numel, dtype=dtype, device=slot.device)
                _reset(slot, key)
        self._publish(slot, self.table.get(slot.param, {}))

    def was_edited(self, table: Mapping[Tensor, Any]) -> bool:
        return self._edits.seen or table is not self.table

    def adopt(self, table: Mapping[Tensor, Mapping[str, Any]]) -> int:
        """Take over what the user left in `optimizer.state`: a missing entry resets, a replaced tensor is copied.

        Returns a problem's code, in which case nothing has changed.
        """
        entries = [(slot, table.get(slot.param, {})) for slot in self._slots if slot.is_placed]
        for slot, entry in entries:
            if any(key in entry and not _fits(slot, key, entry[key]) for key in slot.state):
                return Problem.BAD_STATE.code(slot.row)
        for slot, entry in entries:
            self.steps[slot.row] = entry.get("step", 0)
            for key, tensor in slot.state.items():
                if key not in entry:
                    _reset(slot, key)
                elif entry[key].data_ptr() != tensor.data_ptr():
                    tensor.copy_(_as_owned(slot, key, entry[key]))
        for slot, entry in entries:
            self._publish(slot, entry)
        self._edits.seen = False
        return 0

    def _publish(self, slot: Slot, previous: Mapping[str, Any]) -> None:
        ours = (*MOMENTS, *MASTER_KEYS.values(), SCALES)
        entry = {key: value for key, value in previous.items() if key not in ours}
        entry["step"] = self.steps[slot.row]
        for key, tensor in slot.state.items():
            entry[key] = slot.unflatten(tensor) if self._shaped and key != SCALES else tensor.detach()
        if isinstance(previous, _Watched) and previous.edits is self._edits:  # the user may hold on to this dict
            dict.clear(previous)
            dict.update(previous, entry)
            dict.__setitem__(self.table, slot.param, previous)
        else:
            dict.__setitem__(self.table, slot.param, _Watched(self._edits, entry))


def fragment_states(slot: Slot) -> Iterator[tuple[Fragment, dict[str, Tensor]]]:
    """Each fragment of `slot`, with views of its part of the state. Scales have the shape that the kernels take."""
    start = scales_start = 0
    for fragment in slot.fragments:
        views = {key: tensor[start : start + fragment.numel] for key, tensor in slot.state.items() if key != SCALES}
        if SCALES in slot.state:
            count = len(MOMENTS) * scale_blocks(fragment.numel)
            views[SCALES] = slot.state[SCALES][scales_start : scales_start + count].view(len(MOMENTS), -1)
            scales_start += count
        start += fragment.numel
        yield fragment, views


def _reset(slot: Slot, key: str) -> None:
    if key == MASTER_KEYS[Master.COPY]:
        slot.state[key].copy_(slot.owned_part(slot.flatten(slot.data.detach())))
    else:
        slot.state[key].fill_(1 if key == SCALES else 0)


def _fits(slot: Slot, key: str, value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.shape == slot.state[key].shape or (key != SCALES and value.shape == slot.shape)


def _as_owned(slot: Slot, key: str, value: Tensor) -> Tensor:
    return value if value.shape == slot.state[key].shape else slot.owned_part(slot.flatten(value))
