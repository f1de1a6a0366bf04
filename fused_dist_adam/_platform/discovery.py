"""Finds objects that nothing leads to from a parameter, such as its model and its DDP wrapper.

A search leaves no reference behind, and leaves what `gc.disable()` and `gc.freeze()` have done as it is.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from . import reachable, torch_private

_T = TypeVar("_T")
_FEW_KINDS = 8  # up to here, asking for the referrers of the classes is quicker than listing all objects


def reentrant_checkpoint_exists() -> bool:
    """Torch's, Megatron's and DeepSpeed's reentrant checkpoints all leave a node with that word in its name."""
    return bool(_instances([kind for kind in _subclasses(BackwardCFunction) if "Checkpoint" in kind.__name__]))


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
        return _instances([kind for kind in new if kind.__name__ == "CompiledFunctionBackward"])


def captured_cuda_graph_exists(params: Sequence[Tensor]) -> bool:
    return bool(still_in_use(lambda: list(filter(_has_captured, _instances_around(params, torch.cuda.CUDAGraph)))))


def ddp_wrappers(params: Sequence[Tensor]) -> list[DistributedDataParallel]:
    """Those of `params` are among them."""
    return [wrapper for wrapper in _instances_around(params, DistributedDataParallel) if "reducer" in vars(wrapper)]


def models_of(params: Sequence[Tensor]) -> list[nn.Module]:
    """The outermost modules that hold any of these parameters."""
    ours = set(map(id, params))
    modules = [module for module in _instances_around(params, nn.Module) if type(vars(module).get("_modules")) is dict]
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    tables = ((module, vars(module).get("_parameters")) for module in modules)
    rising = [
        module
        for module, table in tables
        if isinstance(table, dict) and not ours.isdisjoint(map(id, dict.values(table)))
    ]
    seen, roots = set(), []
    while rising:
        module = rising.pop()
        if id(module) not in seen:
            seen.add(id(module))
            rising += parents.get(id(module), [])
            roots += [] if id(module) in parents else [module]
    return roots


def holds_layer(params: Sequence[Tensor], kind: type[nn.Module]) -> bool:
    """Whether such a layer is in a model that holds `params`."""

    def layers() -> list[nn.Module]:
        return [layer for model in models_of(params) for layer in model.modules() if isinstance(layer, kind)]

    return bool(_instances_around(params, kind) and still_in_use(layers))


def backward_runs(function: str) -> bool:
    """Whether the running backward pass includes an `autograd.Function` of this name."""
    kinds = [kind for kind in _subclasses(BackwardCFunction) if kind.__name__ == f"{function}Backward"]
    return any(map(torch_private.is_in_this_backward, _instances(kinds)))


def still_in_use(search: Callable[[], list[_T]]) -> list[_T]:
    """What `search` finds, without objects that the script has dropped and that linger in a reference cycle."""
    if not search():
        return []
    gc.collect()
    return search()


def _instances_around(params: Sequence[Tensor], kind: type[_T]) -> list[_T]:
    """The collector does not list what `gc.freeze()` has frozen, but then it does not list the parameters either.

    That is so because a model, a wrapper or a CUDA graph is complete only after its parameters exist.
    """
    kinds = {kind, *_subclasses(kind)}
    listed: list[Any] = _instances([*kinds, *set(map(type, params))])
    found = [item for item in listed if type(item) in kinds]
    if set(map(id, params)).difference(map(id, listed)) and gc.get_freeze_count():
        found = list({id(item): item for item in (*found, *reachable.instances(kinds))}.values())
    return found


def _has_captured(graph: torch.cuda.CUDAGraph) -> bool:
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _subclasses(kind: type[_T]) -> Iterator[type[_T]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _instances(kinds: list[type[_T]]) -> list[_T]:
    """It runs as one call into C: another thread must not resume while its half-built tuples are referenced."""
    if len(kinds) <= _FEW_KINDS:
        return [item for item in gc.get_referrers(*kinds) if type(item) in kinds] if kinds else []
    objects: list[Any] = []  # it comes to hold itself and these iterators, so only emptying it frees anything
    fill: Iterator[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    select = itertools.compress(objects, map(set(kinds).__contains__, map(type, objects)))
    empty: Iterator[Any] = filter(None, map(list.clear, [objects]))
    try:
        return list(itertools.chain(fill, select, empty))
    finally:
        objects.clear()
