"""Finds objects that nothing leads to from a parameter, such as its model and its DDP wrapper."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from typing import TypeVar

from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

_T = TypeVar("_T")
_FEW_KINDS = 8  # up to here, asking for the referrers of the classes is quicker than listing all objects


def reentrant_checkpoint_exists() -> bool:
    """Torch's, Megatron's and DeepSpeed's reentrant checkpoints all leave a node with that word in its name."""
    return bool(_instances([kind for kind in _subclasses(BackwardCFunction) if "Checkpoint" in kind.__name__]))


def ddp_wrappers() -> list[DistributedDataParallel]:
    return [wrapper for wrapper in instances_of(DistributedDataParallel) if "reducer" in vars(wrapper)]


def instances_of(kind: type[_T]) -> list[_T]:
    return _instances([kind, *_subclasses(kind)])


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
