"""Tells a listener before each call of a module.

A forward hook would stop `torch.jit.script`, go into copies and pickles of the model, and become part of a compiled
graph. So this uses the place where `Module.compile()` puts its function, which has none of those faults. Dynamo skips
that place where it inlines the module, as in a compiled function that calls it.
"""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import torch_private

_PLACE = "_compiled_call_impl"


class _Call:
    def __init__(self, module: nn.Module) -> None:
        self.listeners: list[tuple[int, weakref.WeakMethod[Callable[[nn.Module], None]]]] = []
        self._module, self._compiled = weakref.ref(module), vars(module).get(_PLACE)
        self._process = os.getpid()  # a DataLoader's worker may call its copy of the module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if not torch.compiler.is_compiling():
            self._tell(module)
        return (self._compiled or module._call_impl)(*args, **kwargs)

    @torch_private.never_compiled
    def _tell(self, module: nn.Module) -> None:
        for _, reference in self.listeners if self._process == os.getpid() and not _is_traced() else ():
            if (listener := reference()) is not None:
                listener(module)

    def __del__(self) -> None:
        """`module.compile()` has taken the place, so go in front of its function."""
        for order, reference in self.listeners:
            if (module := self._module()) is not None and (listener := reference()) is not None:
                listen(module, listener, order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for a module whose `__getstate__` does not leave it out


torch_private.start_no_graph_in(_Call.__call__)


def _is_traced() -> bool:
    """By `torch.jit`, `make_fx`, fake tensors or `torch.func`, which would take a listener's work along."""
    keys = torch._C._TorchDispatchModeKey
    tracers = torch._C._get_dispatch_mode(keys.PROXY), torch._C._get_dispatch_mode(keys.FAKE)
    return any(tracers) or bool(torch._C._get_tracing_state()) or torch._C._are_functorch_transforms_active()


def listen(module: nn.Module, listener: Callable[[nn.Module], None], order: int) -> None:
    """`listener` is a bound method, and is held weakly. Those of a lower `order` are told first."""
    if not isinstance(call := vars(module).get(_PLACE), _Call):
        call = vars(module)[_PLACE] = _Call(module)
        if next(filter(inspect.get_annotations, type(module).__mro__)) is nn.Module:
            vars(module)["__annotations__"] = {"training": bool}  # `torch.jit.script` would fail on that of `_PLACE`
    if all(reference() != listener for _, reference in call.listeners):
        alive = [each for each in call.listeners if each[1]() is not None]
        call.listeners = sorted([*alive, (order, weakref.WeakMethod(listener))], key=lambda each: each[0])
