"""Finds objects that nothing leads to from a parameter, such as its model and its DDP wrapper."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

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


def captured_cuda_graph_exists() -> bool:
    if not any(map(_has_captured, instances_of(torch.cuda.CUDAGraph))):
        return False
    gc.collect()  # the script may have dropped it, inside a reference cycle
    return any(map(_has_captured, instances_of(torch.cuda.CUDAGraph)))


def ddp_wrappers() -> list[DistributedDataParallel]:
    return [wrapper for wrapper in instances_of(DistributedDataParallel) if "reducer" in vars(wrapper)]


def instances_of(kind: type[_T]) -> list[_T]:
    return _instances([kind, *_subclasses(kind)])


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
    objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
    return list(itertools.compress(objects, map(set(kinds).__contains__, map(type, again))))
