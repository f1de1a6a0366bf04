"""The one door: everything that this package sends to another rank through torch.distributed starts here.

Each call has a label that says what it is for, and gets a number that counts this process's calls over all groups. The
logger `fused_dist_adam.collectives` lists them at DEBUG, which shows where the order of two ranks parts.

The process group's own methods are called, since the checks in `torch.distributed`'s functions cost the host about as
much as the launch.
"""

from __future__ import annotations

import functools
import itertools
import logging
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .._platform import torch_private
from .._platform.cuda import selected
from ..errors import logger

_T = TypeVar("_T")
_log = logger.getChild("collectives")
_numbers = itertools.count(1)
_options = functools.cache(torch_private.async_options)


class Pending:
    """An operation in flight. Its tensors must be left alone until `wait` has been called."""

    __slots__ = ("_work", "label", "number")

    def __init__(self, work: Work, operation: str, label: str, group: ProcessGroup) -> None:
        self._work = work
        self.label = label
        self.number = _announce(operation, label, group)

    def wait(self) -> None:
        """On a GPU this orders the current stream after the operation, and does not block the host."""
        self._work.wait()


def all_reduce(tensor: Tensor, op: Any, group: ProcessGroup, label: str) -> Pending:
    return Pending(group.allreduce([tensor], _options("Allreduce", reduceOp=op)), "all-reduce", label, group)


def reduce_scatter(shard: Tensor, whole: Tensor, group: ProcessGroup, label: str) -> Pending:
    work = getattr(group, torch_private.REDUCE_SCATTER)(shard, whole, _options("ReduceScatter"))
    return Pending(work, "reduce-scatter", label, group)


def all_to_all(incoming: Tensor, outgoing: Tensor, group: ProcessGroup, label: str) -> Pending:
    """In equal parts."""
    work = getattr(group, torch_private.ALL_TO_ALL)(incoming, outgoing, [], [], _options("AllToAll"))
    return Pending(work, "all-to-all", label, group)


def all_gather(whole: Tensor, shard: Tensor, group: ProcessGroup, label: str) -> Pending:
    work = getattr(group, torch_private.ALL_GATHER)(whole, shard, _options("Allgather"))
    return Pending(work, "all-gather", label, group)


def all_gather_many(wholes: list[Tensor], shards: list[Tensor], group: ProcessGroup, label: str) -> Pending:
    """Several all-gathers of one dtype in one launch. Not every backend has it."""
    work = getattr(group, torch_private.ALL_GATHER_MANY)(wholes, shards, _options("Allgather"))
    return Pending(work, "all-gather", label, group)


def broadcast(tensor: Tensor, group: ProcessGroup, label: str) -> Pending:
    """From the group's first rank."""
    return Pending(group.broadcast([tensor], _options("Broadcast", rootRank=0)), "broadcast", label, group)


def send(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Pending:
    return Pending(group.send([_as_bytes(tensor)], peer, tag), "send", label, group)


def receive(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Pending:
    return Pending(group.recv([_as_bytes(tensor)], peer, tag), "receive", label, group)


def gather_objects(value: _T, group: ProcessGroup, device: torch.device | None, label: str) -> list[_T]:
    """It blocks the host. NCCL sends objects through the current GPU, so `device` must be this rank's own."""
    _announce("all-gather of objects", label, group)
    values: list[Any] = [None] * group.size()
    with selected(device):
        dist.all_gather_object(values, value, group)
    return values


def broadcast_object(value: _T, group: ProcessGroup, device: torch.device | None, label: str) -> _T:
    """From the group's first rank, and otherwise as `gather_objects`."""
    _announce("broadcast of an object", label, group)
    box = [value]
    with selected(device):
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
    return box[0]


def _announce(operation: str, label: str, group: ProcessGroup) -> int:
    number = next(_numbers)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("#%d: %s over %d ranks, for %s", number, operation, group.size(), label)
    return number


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)  # gloo refuses some dtypes, but never bytes
