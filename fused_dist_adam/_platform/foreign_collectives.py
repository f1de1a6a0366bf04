"""Tells whether a backward pass has collectives besides ours. No result depends on it, only memory and waits.

Afterwards, the counts of the process groups tell. For the first backward there is only the code that it may run:
the classes of its autograd nodes, and the hooks.
"""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import discovery, torch_private

_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|^(broadcast|barrier|i?recv)$|isend", re.I)
_DEPTH = 3  # of calls that are followed


def hooks_so_far() -> int:
    """A number that rises with each hook that is registered anywhere."""
    return RemovableHandle.next_id


def are_likely(params: Iterable[Tensor], hooks_before: int, only_sync_batch_norm: bool) -> bool:
    """Call this in backward. DTensor's collectives do not count, since all their ranks run the same layers."""

    def communicates(kind: Any) -> bool:
        function = kind._forward_cls
        if only_sync_batch_norm and "SyncBatchNorm" not in kind.__name__:
            return False
        return not function.__module__.startswith("torch.distributed.tensor") and names_one(function.backward)

    if any(map(torch_private.is_in_this_backward, discovery.live_nodes(communicates))):
        return True
    if only_sync_batch_norm:
        return False
    tables: list[Any] = [table for param in params for table in torch_private.hook_tables(param)]
    if hooks_so_far() != hooks_before:  # nothing leads to the hooks that a forward has put on activations
        tables = [table for table in discovery.instances([OrderedDict]) if type(next(iter(table), None)) is int]
    hooks = {id(hook): hook for table in tables for hook in list(table.values()) if not _is_ours(hook)}
    return any(map(names_one, hooks.values()))


def names_one(function: object, depth: int = _DEPTH) -> bool:
    """Whether a function, or one that it calls by name, has the name of a collective in its code."""
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return names_one(function.forward, depth) or names_one(function.backward, depth)
    for attribute in ("func", "__func__", "hook"):  # a partial, a method, or torch's wrapper of a module's hook
        function = (inspect.getattr_static(function, attribute, None) and getattr(function, attribute)) or function
    if type(function) is not FunctionType:
        return False
    names = {*_names(function.__code__), function.__name__}
    if any(map(_COLLECTIVE.search, names)):
        return True
    if not depth or function.__module__ is None or function.__module__.startswith("torch.utils"):
        return False
    used = [function.__globals__.get(name) for name in names] + _closure(function)
    modules = [vars(each) for each in used if type(each) is ModuleType and not each.__name__.startswith("torch")]
    used += [module.get(name) for module in modules for name in names]
    return any(names_one(each, depth - 1) for each in used if type(each) is FunctionType or isinstance(each, type))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _closure(function: FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a cell is empty
        return []


def _is_ours(hook: object) -> bool:
    return type(hook) is FunctionType and str(hook.__module__).startswith("fused_dist_adam")
