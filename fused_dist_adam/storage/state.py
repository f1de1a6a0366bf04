"""This rank's moments, master weights and step counts, and their appearance as `optimizer.state`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import Problem
from .formats import OUR_KEYS
from .param_info import ParamInfo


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
    def __init__(self, infos: Sequence[ParamInfo], device: torch.device, shaped: bool) -> None:
        """With `shaped`, every parameter has one owner, and its moments appear in its own shape."""
        self._infos = infos
        self._shaped = shaped
        self._edits = _Edits()
        self.steps = torch.zeros(0, dtype=torch.float32, device=device)
        self.table: dict[Tensor, dict[str, Any]] = _Table(self._edits, {})  # this is `optimizer.state`

    def grow(self) -> None:
        """Give new parameters a step count."""
        self.steps = torch.cat([self.steps, self.steps.new_zeros(len(self._infos) - len(self.steps))])
        for info in self._infos:
            entry = self.table.get(info.param)
            if entry and "step" in entry:
                dict.__setitem__(entry, "step", self.steps[info.row])

    def allocate(self, info: ParamInfo, amsgrad: bool) -> None:
        """Give a placed parameter exactly the tensors that it needs, and keep those that it has."""
        info.fields = info.formats.fields(amsgrad)
        existing, info.state = info.state, {}
        for key, field in info.fields.items():
            if key in existing:
                info.state[key] = existing[key]
            else:
                info.state[key] = torch.empty(sum(info.field_lengths(field)), dtype=field.dtype, device=info.device)
                _reset(info, key)
        self._publish(info, self.table.get(info.param, {}))

    def was_edited(self, table: Mapping[Tensor, Any]) -> bool:
        return self._edits.seen or table is not self.table

    def adopt(self, table: Mapping[Tensor, Mapping[str, Any]]) -> int:
        """Take over what the user left in `optimizer.state`: a missing entry resets, a replaced tensor is copied.

        Returns a problem's code, in which case nothing has changed.
        """
        entries = [(info, table.get(info.param, {})) for info in self._infos if info.is_placed]
        for info, entry in entries:
            if any(key in entry and not _fits(info, key, entry[key]) for key in info.state):
                return Problem.BAD_STATE.code(info.row)
        for info, entry in entries:
            self.steps[info.row] = entry.get("step", 0)
            for key, tensor in info.state.items():
                if key not in entry:
                    _reset(info, key)
                elif entry[key].data_ptr() != tensor.data_ptr():
                    tensor.copy_(_as_owned(info, key, entry[key]))
        for info, entry in entries:
            self._publish(info, entry)
        self._edits.seen = False
        return 0

    def _publish(self, info: ParamInfo, previous: Mapping[str, Any]) -> None:
        """Make the parameter's entry of `optimizer.state` show its tensors, beside what the script has put there."""
        entry = {key: value for key, value in previous.items() if key not in OUR_KEYS}
        entry["step"] = self.steps[info.row]
        for key, tensor in info.state.items():
            entry[key] = info.unflatten(tensor) if self._shaped and not info.fields[key].length else tensor.detach()
        if isinstance(previous, _Watched) and previous.edits is self._edits:  # the user may hold on to this dict
            dict.clear(previous)
            dict.update(previous, entry)
            dict.__setitem__(self.table, info.param, previous)
        else:
            dict.__setitem__(self.table, info.param, _Watched(self._edits, entry))


def _reset(info: ParamInfo, key: str) -> None:
    info.formats.holding(key).reset(key, info.state[key], lambda: info.owned_part(info.flatten(info.data.detach())))


def _fits(info: ParamInfo, key: str, value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.shape == info.state[key].shape or (not info.fields[key].length and value.shape == info.shape)


def _as_owned(info: ParamInfo, key: str, value: Tensor) -> Tensor:
    return value if value.shape == info.state[key].shape else info.owned_part(info.flatten(value))
