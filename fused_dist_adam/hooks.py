"""The autograd hooks of one optimizer. They hold it weakly, and are removed when it is dropped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from . import _compat
from .slots import Slot

_reducers = WeakIdKeyDictionary()  # from a parameter to a weak reference to the hooks that may reduce its gradient


class Hooks:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self.superseded: int | None = None  # a row that a newer optimizer has claimed
        self.on_superseded: Callable[[], None] | None = None
        self.user: Callable[[], object | None] = lambda: None
        weakref.finalize(self, _remove, self._handles).atexit = False

    def claim(self, slots: Sequence[Slot]) -> None:
        """Only one optimizer can reduce a gradient. A script that builds a second usually drops the first."""
        for other, row in _claims_on(slots):
            if other is not self:
                other.superseded = row
                if other.on_superseded is not None:
                    other.on_superseded()
        for slot in slots:
            _reducers[slot.param] = weakref.ref(self), slot.row

    def after_accumulating(self, slots: Sequence[Slot], method: Callable[[Slot], None]) -> None:
        self._register(slots, method, "register_post_accumulate_grad_hook")

    def before_accumulating(self, slots: Sequence[Slot], method: Callable[[Slot], None]) -> None:
        self._register(slots, method, "register_hook")

    def _register(self, slots: Sequence[Slot], method: Callable[[Slot], None], kind: str) -> None:
        reference = weakref.WeakMethod(method)
        for slot in slots:
            param, trainable = slot.param, slot.param.requires_grad
            param.requires_grad_(True)  # torch refuses hooks on a frozen parameter, which may be unfrozen later
            self._handles.append(getattr(param, kind)(_hook(reference, weakref.ref(slot))))
            param.requires_grad_(trainable)


def previous_users(slots: Sequence[Slot]) -> list[object]:
    """The optimizers that a new one for these parameters takes over from."""
    return [hooks.user() for hooks, _ in _claims_on(slots)]


def _claims_on(slots: Sequence[Slot]) -> list[tuple[Hooks, int]]:
    claims = (_reducers.get(slot.param) for slot in slots)
    return [(hooks, claim[1]) for claim in claims if claim is not None and (hooks := claim[0]()) is not None]


def _hook(method: weakref.WeakMethod[Any], slot: weakref.ref[Slot]) -> Callable[[Tensor], None]:
    def hook(tensor: Tensor) -> None:
        if (call := method()) is not None:
            call(slot())

    wrapped = _compat.outside_dynamo(hook)
    wrapped.__torch_unserializable__ = True  # type: ignore[attr-defined]  # or torch.save warns about it
    return wrapped


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
