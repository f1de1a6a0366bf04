"""Tells an optimizer that reduces for others when one of those is about to step."""

from __future__ import annotations

import functools
import weakref
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._platform import torch_private


class Listener(Protocol):
    def before_step_of(self, optimizer: Optimizer) -> None: ...


_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()


def listen(listener: Listener, position: int) -> None:
    """Listeners may communicate, so they are called in the order of their positions."""
    _register()
    _listeners[position] = listener


def holds(optimizer: Optimizer, ours: object) -> bool:
    """Whether it holds `ours`, as a class does that makes two optimizers look like one to a trainer."""
    for value in vars(optimizer).values():
        items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
        if any(item is ours for item in items):
            return True
    return False


@functools.cache
def _register() -> None:
    """The hook stays, since the collector could otherwise remove it while torch is going through its hooks."""
    register_optimizer_step_pre_hook(_before_step)


@torch_private.never_compiled
def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for _, listener in sorted(_listeners.items()):
        listener.before_step_of(optimizer)
