"""Tells a listener before each call of a module.

A forward hook would stop `torch.jit.script`, go into copies and pickles of the model, and become part of a compiled
graph. So this uses the place where `Module.compile()` puts its function, which has none of those faults. Dynamo skips
that place where it inlines the module, as in a compiled function that calls it. `torch.compile(module)` does so too
for torch's own classes, so we also take the place in its wrapper.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from . import discovery, torch_private

_PLACE = "_compiled_call_impl"


class _Listeners:
    """Those of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.ordered: list[tuple[int, weakref.WeakMethod[Callable[[nn.Module], None]]]] = []
        self.callers: set[int] = set()  # threads inside a call; one from itself or its compiled wrapper is no new call
        self._process = os.getpid()  # a DataLoader's worker may call its copy of the module

    @torch_private.never_compiled
    def tell(self) -> None:
        for _, reference in self.ordered if self._process == os.getpid() else ():
            if (listener := reference()) is not None and (module := self.module()) is not None:
                listener(module)


class _Call:
    """Stands in the place of a module that is listened to, or in that of its compiled wrapper."""

    def __init__(self, module: nn.Module, listeners: _Listeners) -> None:
        self.listeners, self._module, self.compiled = listeners, weakref.ref(module), vars(module).get(_PLACE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A module that has copied another's `__dict__` has this object too, and torch does not pass the module.
        caller = None if torch.compiler.is_compiling() else sys._getframe(1).f_locals.get("self")
        module: Any = caller if getattr(caller, _PLACE, None) is self else self._module()
        run = self.compiled or module._call_impl
        if torch.compiler.is_compiling() or (thread := threading.get_ident()) in self.listeners.callers:
            return run(*args, **kwargs)
        self.listeners.tell()
        try:
            self.listeners.callers.add(thread)
            return run(*args, **kwargs)
        finally:
            self.listeners.callers.discard(thread)

    def __del__(self) -> None:
        """`module.compile()` has taken the place, so go in front of its function."""
        if self.listeners.ordered and (module := self._module()) is not None:
            _take_place(module, self.listeners)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for a module whose `__getstate__` does not leave it out


torch_private.start_no_graph_in(_Call.__call__, but_in_callees=True)


def is_traced() -> bool:
    """By `torch.jit`, `make_fx`, fake tensors or `torch.func`, which would take a listener's work along."""
    keys = torch._C._TorchDispatchModeKey
    tracers = torch._C._get_dispatch_mode(keys.PROXY), torch._C._get_dispatch_mode(keys.FAKE)
    return any(tracers) or bool(torch._C._get_tracing_state()) or torch._C._are_functorch_transforms_active()


def listen(modules: Iterable[nn.Module], listener: Callable[[nn.Module], None], order: int) -> None:
    """`listener` is a bound method, and is held weakly. Those of a lower `order` are told first."""
    _hear_of_new_wrappers()
    wrappers = discovery.compiled_wrappers()
    for module in modules:
        listeners = _take_place(module, _Listeners(module)).listeners
        if all(reference() != listener for _, reference in listeners.ordered):
            alive = [each for each in listeners.ordered if each[1]() is not None]
            listeners.ordered = sorted([*alive, (order, weakref.WeakMethod(listener))], key=lambda each: each[0])
        for wrapper in wrappers.get(id(module), ()):
            _take_place(wrapper, listeners).listeners = listeners


def stop_listening(module: nn.Module, listener: Callable[[nn.Module], None]) -> None:
    """The last listener gives the place back."""
    if isinstance(call := vars(module).get(_PLACE), _Call):
        call.listeners.ordered = [each for each in call.listeners.ordered if each[1]() not in (None, listener)]
        if not call.listeners.ordered:
            del vars(module)[_PLACE]
            vars(module).update({_PLACE: call.compiled} if call.compiled else {})


def _take_place(module: nn.Module, listeners: _Listeners) -> _Call:
    """A call that is there already keeps its own listeners."""
    if not isinstance(call := vars(module).get(_PLACE), _Call):
        call = vars(module)[_PLACE] = _Call(module, listeners)
        if next(filter(inspect.get_annotations, type(module).__mro__)) is nn.Module:
            vars(module)["__annotations__"] = {"training": bool}  # `torch.jit.script` would fail on that of `_PLACE`
    return call


@functools.cache
def _hear_of_new_wrappers() -> None:
    torch_private.on_new_submodule(_follow_into_wrapper)


def _follow_into_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == discovery.COMPILED_CHILD and child is not None and isinstance(call := vars(child).get(_PLACE), _Call):
        _take_place(parent, call.listeners)
