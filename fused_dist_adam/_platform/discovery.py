"""Finds objects that nothing leads to from a parameter: modules, DDP wrappers and autograd nodes.

From the import of this package on, modules are noted in a weak table as torch builds, copies or unpickles them. That
catches every DDP wrapper, whenever it is built, and models that `gc.freeze()` hides later. A search of the heap adds
the others, such as those that are older than the import.

Nothing here keeps an object alive, or changes what `gc.disable()` and `gc.freeze()` have done.
"""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from . import patches, torch_private

_T = TypeVar("_T")
COMPILED_CHILD = "_orig_mod"  # the name under which the wrapper from `torch.compile` holds its module
_FEW_KINDS = 8  # up to here, asking for the referrers of the classes is quicker than listing all objects

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id
# The collector cannot see frozen objects, and this class is older than any module.
_WAS_FROZEN_BEFORE_IMPORT = gc.get_freeze_count() > 0 and not any(
    each is nn.Module for each in gc.get_referrers(nn.Module.__mro__)
)


def search_for_modules() -> None:
    kinds: list[type[nn.Module]] = [nn.Module, *_subclasses(nn.Module)]
    _modules.update((id(module), module) for module in instances(kinds))


def ddp_wrappers() -> list[DistributedDataParallel]:
    """All whose construction has succeeded."""
    return [each for each in _known() if isinstance(each, DistributedDataParallel) and "reducer" in vars(each)]


def compiled_wrappers() -> dict[int, list[nn.Module]]:
    """By a module's id, what `torch.compile(module)` has returned."""
    found: dict[int, list[nn.Module]] = {}
    for each in _known():
        if isinstance(table := vars(each).get("_modules"), dict) and COMPILED_CHILD in table:
            found.setdefault(id(table[COMPILED_CHILD]), []).append(each)
    return found


def is_frozen(module: nn.Module) -> bool:
    """Whether `gc.freeze()` hides it from the collector, which then cannot tell whether the script has dropped it."""
    return gc.get_freeze_count() > 0 and id(module) not in map(id, instances([type(module)]))


def may_have_hidden_owner(param: torch.Tensor) -> bool:
    """Whether `gc.freeze()` may have hidden it, and so its module, before modules were noted."""
    return _WAS_FROZEN_BEFORE_IMPORT and id(param) not in map(id, gc.get_objects())


def outermost_modules(param_ids: Collection[int]) -> list[nn.Module]:
    """Of the known modules that hold any of these parameters, those that no other module contains."""
    parents: dict[int, list[nn.Module]] = {}
    holders = []
    unvisited = _known()
    visited = set(map(id, unvisited))
    while unvisited:
        module = unvisited.pop()
        if any(id(param) in param_ids for param in _entries(module, "_parameters")):
            holders.append(module)
        for child in _entries(module, "_modules"):
            parents.setdefault(id(child), []).append(module)
            if id(child) not in visited:
                visited.add(id(child))
                unvisited.append(child)
    seen, roots = set(), []
    while holders:
        module = holders.pop()
        if id(module) not in seen:
            seen.add(id(module))
            holders += parents.get(id(module), [])
            roots += [] if id(module) in parents else [module]
    return roots


def _entries(module: nn.Module, name: str) -> list[Any]:
    """A module may be half built or scripted. `dict.values` does not wait for an overlapped gather."""
    if name == "_modules" and (traced := vars(module).get("_actual_script_module")) is not None:
        return [traced]
    table = vars(module).get(name, {})
    return [each for each in (dict.values(table) if isinstance(table, dict) else table.values()) if each is not None]


def reentrant_checkpoint_exists() -> bool:
    """Torch's, Megatron's and DeepSpeed's reentrant checkpoints all leave a node with that word in its name."""
    kinds = [kind for kind in _subclasses(BackwardCFunction) if "Checkpoint" in kind.__name__]
    return bool(instances(list(itertools.compress(kinds, has_instances(kinds)))))


def pipeline_stage_modules() -> list[nn.Module]:
    """Those of the stages of `torch.distributed.pipelining` that pass their outputs to other ranks."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return []
    kinds: list[Any] = [module.PipelineStage.__base__, *_subclasses(module.PipelineStage.__base__)]
    return still_in_use(lambda: [each.submod for each in instances(kinds) if vars(each).get("group_size", 1) > 1])


class _NeverApplied(torch.autograd.Function):
    """The class of its nodes shows how many references such a class has while it has no instance."""


def has_instances(kinds: list[type[BackwardCFunction]]) -> list[bool]:
    """Each node refers to its class, so the count of references tells without a search of the heap."""
    unused, *counts = map(sys.getrefcount, [_NeverApplied._backward_cls, *kinds])
    return [count - 1 != unused for count in counts]  # `kinds` holds one


class CompiledNodes:
    """`torch.compile` makes one autograd node of a graph's whole backward, and a new class for each graph."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()

    def of_new_graphs(self) -> list[BackwardCFunction]:
        """The live nodes of graphs that were compiled since the last call. Without any, it takes microseconds."""
        kinds = BackwardCFunction.__subclasses__()  # the newest is last
        if not kinds or kinds[-1] in self._seen:
            return []
        new = [kind for kind in kinds if kind not in self._seen]
        self._seen.update(new)
        graphs = [kind for kind in new if kind.__name__ == "CompiledFunctionBackward"]
        del kinds, new
        return instances(list(itertools.compress(graphs, has_instances(graphs))))


def still_in_use(search: Callable[[], list[_T]]) -> list[_T]:
    """What `search` finds, without objects that the script has dropped and that linger in a reference cycle."""
    if not search():
        return []
    gc.collect()
    return search()


def _known() -> list[nn.Module]:
    references = _modules.valuerefs()  # a copy, since another thread may be building a module
    return [module for reference in references if (module := reference()) is not None]


def _note_owner(owner: nn.Module, name: str, member: object) -> None:
    if not torch.compiler.is_compiling():  # Dynamo traces this hook when a forward slices a ModuleList
        _modules[id(owner)] = owner


def _note_copy(run: Callable[[], None], self: nn.Module) -> None:
    """Torch has no hook for a module that is copied or unpickled."""
    run()
    _note_owner(self, "", None)


def _start_noting_modules() -> None:
    torch_private.on_new_submodule(_note_owner)
    nn.modules.module.register_module_parameter_registration_hook(_note_owner)
    patches.wrap(nn.Module, "__setstate__", _note_copy)
    search_for_modules()


def _subclasses(kind: type[_T]) -> Iterator[type[_T]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def instances(kinds: list[type[_T]]) -> list[_T]:
    """It runs as one call into C: another thread must not resume while its half-built tuples are referenced."""
    if len(kinds) <= _FEW_KINDS and OrderedDict not in kinds:  # instances of a C type do not refer to it
        return [item for item in gc.get_referrers(*kinds) if type(item) in kinds] if kinds else []
    objects: list[Any] = []  # it comes to hold itself and these iterators, so only emptying it frees anything
    fill: Iterator[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    select = itertools.compress(objects, map(set(kinds).__contains__, map(type, objects)))
    empty: Iterator[Any] = filter(None, map(list.clear, [objects]))
    try:
        return list(itertools.chain(fill, select, empty))
    finally:
        objects.clear()


_start_noting_modules()
