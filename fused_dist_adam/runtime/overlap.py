"""Makes a model wait for the all-gather of each weight just before it uses it, so that gathers overlap forward.

A module may read a child's weight without calling the child, so forward hooks are not enough. While gathers are
pending, each module's table of parameters is swapped for one that waits on any access.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..errors import Warnings
from ..state.param_info import ParamInfo
from .gather import Gathers

_keys = itertools.count()
_overlaps: weakref.WeakValueDictionary[int, GatherOverlap] = weakref.WeakValueDictionary()


class GatherOverlap:
    def __init__(self, gathers: Gathers, infos: Sequence[ParamInfo]) -> None:
        self._gathers = gathers
        self._infos = infos
        self._key = next(_keys)
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._modules: list[tuple[weakref.ref[nn.Module], list[int]]] = []
        self._uncovered: list[int] = []  # rows that no module of the attached models can wait for
        self._indexed: object = None
        self._handles: list[RemovableHandle] = []
        self._compiled = False
        self._warnings = Warnings()
        _overlaps[self._key] = self
        weakref.finalize(self, _detach, gathers, self._handles).atexit = False

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models)

    def add(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"attach() takes the model, as a torch.nn.Module, not a {type(model).__name__}")
        if {id(info.param) for info in self._infos}.isdisjoint(map(id, model.parameters())):
            raise ValueError(
                "attach() got a model that has none of this optimizer's parameters; pass the one it trains"
            )
        torch.compiler.assume_constant_result(_meet_compiler)  # as a decorator, it would load Dynamo at import
        self._models.add(model)
        self._index()

    def end_step(self) -> None:
        """Wait for the step's gathers, except for those that an attached model will wait for in its next forward."""
        may_defer = self._gathers.may_outlast_step and self._gathers.pending
        if may_defer and self._compiled:
            self._warnings.once(
                "overlap_param_sync=True has no effect on a model under torch.compile, whose graph reads all weights "
                "at once; step() now waits for the gathers"
            )
        if not may_defer or self._compiled or not self._models:
            self._gathers.finish()
            return
        if self._indexed != self._tables():  # parameters were added, or have moved, as under a new parametrization
            self._index()
        self._gathers.wait_for(self._uncovered)
        self._gathers.outlast_step()
        for reference, rows in self._modules:
            if (module := reference()) is not None:
                vars(module)["_parameters"] = _WaitingParameters(module, self._gathers, rows)

    def finish(self) -> None:
        self._gathers.finish()
        for reference, _ in self._modules:
            if (module := reference()) is not None and isinstance(module._parameters, _WaitingParameters):
                module._parameters.release()

    def join_stream(self) -> None:
        """A module whose weights were waited for may run again, on another CUDA stream."""
        self._gathers.wait_for(())

    def stop_deferring(self) -> None:
        self.finish()
        self._compiled = True

    def _index(self) -> None:
        """Find the module of each parameter, and hook it."""
        self.finish()
        _detach(self._gathers, self._handles)
        row_of = {id(info.param): info.row for info in self._infos}
        covered, unguarded = set(), set()
        self._modules = []
        for module in dict.fromkeys(module for model in self._models for module in model.modules()):
            rows = [row_of[id(param)] for param in module.parameters(recurse=False) if id(param) in row_of]
            # Both read their weights without the table. An RNN does in flatten_parameters(), which runs no hook.
            if isinstance(module, torch.jit.ScriptModule | nn.RNNBase):
                unguarded.update(rows)
            elif rows:
                covered.update(rows)
                self._modules.append((weakref.ref(module), rows))
                self._handles.append(module.register_forward_pre_hook(AttachHook(self._key), prepend=True))
        self._uncovered = sorted(set(row_of.values()) - (covered - unguarded))
        self._indexed = self._tables()

    def _tables(self) -> object:
        """A value that changes when the result of `_index` would."""
        modules = (reference() for reference, _ in self._modules)
        return len(self._infos), [
            module is not None and list(map(id, module._parameters.values())) for module in modules
        ]


class _WaitingParameters(dict[str, Any]):
    """Stands in for `module._parameters`. The first access waits for the gathers, and puts the original back."""

    def __init__(self, module: nn.Module, gathers: Gathers, rows: list[int]) -> None:
        table = module._parameters
        self._original: dict[str, Any] = table._original if isinstance(table, _WaitingParameters) else table
        super().__init__(self._original)
        self._module = weakref.ref(module)
        self._gathers = weakref.ref(gathers)
        self._rows = rows

    def release(self) -> dict[str, Any]:
        if (gathers := self._gathers()) is not None:
            gathers.wait_for(self._rows)
        if (module := self._module()) is not None and module._parameters is self:
            vars(module)["_parameters"] = self._original
        return self._original

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self.release()),)


def _after_waiting(name: str) -> Callable[..., Any]:
    def method(self: _WaitingParameters, *args: Any) -> Any:
        return getattr(self.release(), name)(*args)

    return method


for _name in ("__getitem__", "__setitem__", "__delitem__", "copy", "get", "items", "pop", "update", "values"):
    setattr(_WaitingParameters, _name, _after_waiting(_name))


class AttachHook:
    """Covers modules that keep their own references to their weights. A copy of the model gets an idle one.

    A pickled model names this class, under the path that the package's `__init__` gives it.
    """

    def __init__(self, key: int = -1) -> None:
        self.key = key

    def __call__(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            _meet_compiler(self.key)
        elif isinstance(module._parameters, _WaitingParameters):
            module._parameters.release()
        elif (overlap := _overlaps.get(self.key)) is not None:
            overlap.join_stream()

    def __reduce__(self) -> tuple[Any, ...]:
        return AttachHook, ()


def _meet_compiler(key: int) -> bool:
    """Dynamo runs this while it traces, and leaves it out of the graph."""
    if (overlap := _overlaps.get(key)) is not None:
        overlap.stop_deferring()
    return True


def _detach(gathers: Gathers, handles: list[RemovableHandle]) -> None:
    gathers.finish()
    while handles:
        handles.pop().remove()
