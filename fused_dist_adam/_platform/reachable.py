"""Follows references from the script's variables, which finds objects that `gc.freeze()` hides from the collector.

Unfreezing them for a scan could not be undone: `gc.freeze()` would then also freeze all that was made since.
"""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Collection
from types import FrameType, ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

# Scripts freeze large data sets, which must not be read through. The search goes to the nearest objects first.
_LONGEST_CONTAINER = 10_000
_MOST_OBJECTS = 1_000_000
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_LIBRARIES = sys.stdlib_module_names | {"torch"}  # wherever they are installed


def instances(kinds: Collection[type[_T]]) -> list[_T]:
    """Those that a running function or one of the script's own modules leads to."""
    seen: dict[int, object] = {id(sys.modules): sys.modules}  # it holds them, so that no id is used again
    level = _variables_of_running_functions()
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            if _is_library(name, namespace):
                seen[id(namespace)] = namespace
            else:
                level.append(namespace)
    found: list[Any] = []
    while level and len(seen) < _MOST_OBJECTS:
        new = {id(item): item for item in filter(gc.is_tracked, level) if id(item) not in seen}
        seen |= new
        found += [item for item in new.values() if type(item) in kinds]
        level = gc.get_referents(*[item for item in new.values() if not _is_data_set(item)])
    return found


def _is_data_set(item: Any) -> bool:
    return type(item) in _CONTAINERS and len(item) > _LONGEST_CONTAINER


def _is_library(name: str, namespace: dict[str, Any]) -> bool:
    path = str(namespace.get("__file__"))
    is_installed = "site-packages" in path or "dist-packages" in path
    return name != "__main__" and (is_installed or name.partition(".")[0] in _LIBRARIES)


def _variables_of_running_functions() -> list[object]:
    """Of all threads, since a GPU's backward runs in one of its own."""
    values: list[object] = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_globals is not globals():
                values += [*_locals_of(frame), *frame.f_globals.values()]
            frame = frame.f_back
    return values


def _locals_of(frame: FrameType) -> list[object]:
    variables, code = frame.f_locals, frame.f_code
    values = list(variables.values())
    # Before Python 3.13 the frame keeps this copy of its variables, and so `del` would no longer free an object.
    is_copy = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and sys.getrefcount(variables) <= 3:  # no debugger or `locals()` holds it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values
