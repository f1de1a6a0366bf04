"""Tells whether a backward pass has collectives besides ours. No result depends on it, only memory and waits.

Afterwards, the counts of the process groups tell. For the first backward there is only the code that it may run:
the classes of its autograd nodes, and the hooks.
"""

from __future__ import annotations

import inspect
import re
from collections import OrderedDict
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from . import discovery, torch_private

_COLLECTIVE = re.compile(r"all_?(reduce|gather|to_?all)|reduce_?scatter|^(broadcast|barrier|i?recv)$|isend", re.I)
_DEPTH = 3  # of calls that are followed


def are_likely(only_sync_batch_norm: bool) -> bool:
    """Call this in backward. DTensor's collectives do not count, since all their ranks run the same layers."""
    nodes: list[Any] = discovery.live_nodes(lambda name: not only_sync_batch_norm or "SyncBatchNorm" in name)
    kinds = {node._forward_cls for node in nodes if torch_private.is_in_this_backward(node)}
    if any(names_one(kind.backward) for kind in kinds if not kind.__module__.startswith("torch.distributed.tensor")):
        return True
    tables: list[OrderedDict[Any, Any]] = [] if only_sync_batch_norm else discovery.instances([OrderedDict])
    hooks = [hook for table in tables if type(next(iter(table), None)) is int for hook in list(table.values())]
    return any(map(names_one, {id(hook): hook for hook in hooks if not _is_ours(hook)}.values()))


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
