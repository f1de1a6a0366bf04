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
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .._platform import torch_private
from .._platform.cuda import selected
from ..errors import logger
from .interruptible import is_from_backend
from .pending import Blocking, blocks_host, call_blocking, raise_explained
from .pending import Pending as Pending
from .stalls.watchdog import progress_of

_T = TypeVar("_T")
_log = logger.getChild("collectives")
_numbers = itertools.count(1)
_between_two_ranks: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()
_options = functools.cache(torch_private.async_options)


def all_reduce(tensor: Tensor, op: Any, group: ProcessGroup, label: str) -> Pending:
    work = group.allreduce([tensor], _options("Allreduce", reduceOp=op))
    return _launched(work, tensor, "all-reduce", label, group)


def reduce_scatter(shard: Tensor, whole: Tensor, group: ProcessGroup, label: str) -> Pending:
    work = getattr(group, torch_private.REDUCE_SCATTER)(shard, whole, _options("ReduceScatter"))
    return _launched(work, shard, "reduce-scatter", label, group)


def all_to_all(incoming: Tensor, outgoing: Tensor, group: ProcessGroup, label: str) -> Pending:
    """In equal parts."""
    work = getattr(group, torch_private.ALL_TO_ALL)(incoming, outgoing, [], [], _options("AllToAll"))
    return _launched(work, incoming, "all-to-all", label, group)


def all_gather(whole: Tensor, shard: Tensor, group: ProcessGroup, label: str) -> Pending:
    work = getattr(group, torch_private.ALL_GATHER)(whole, shard, _options("Allgather"))
    return _launched(work, whole, "all-gather", label, group)


def all_gather_many(wholes: list[Tensor], shards: list[Tensor], group: ProcessGroup, label: str) -> Pending:
    """Several all-gathers of one dtype in one launch. Not every backend has it."""
    work = getattr(group, torch_private.ALL_GATHER_MANY)(wholes, shards, _options("Allgather"))
    return _launched(work, wholes[0], "all-gather", label, group)


def broadcast(tensor: Tensor, group: ProcessGroup, label: str) -> Pending:
    """From the group's first rank."""
    return _launched(group.broadcast([tensor], _options("Broadcast", rootRank=0)), tensor, "broadcast", label, group)


def send(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Blocking:
    """On gloo only, as is `receive`."""
    return _between_two(group.send, "send", tensor, peer, tag, group, label)


def receive(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Blocking:
    return _between_two(group.recv, "receive", tensor, peer, tag, group, label)


def gather_objects(value: _T, group: ProcessGroup, device: torch.device | None, label: str) -> list[_T]:
    """It blocks the host. NCCL sends objects through the current GPU, so `device` must be this rank's own."""
    values: list[Any] = [None] * group.size()
    _with_objects(lambda: dist.all_gather_object(values, value, group), "all-gather of objects", group, device, label)
    return values


def broadcast_object(value: _T, group: ProcessGroup, device: torch.device | None, label: str) -> _T:
    """From the group's first rank, and otherwise as `gather_objects`."""
    box, root = [value], dist.get_global_rank(group, 0)
    _with_objects(lambda: dist.broadcast_object_list(box, root, group), "broadcast of an object", group, device, label)
    return box[0]


def count_on(group: ProcessGroup) -> int:
    """Its collectives, whoever launched them. Ranks in step agree, unless the script sends between two of them."""
    return torch_private.collectives_launched(group) - _between_two_ranks.get(group, 0)


def _launched(work: Work, tensor: Tensor, operation: str, label: str, group: ProcessGroup) -> Pending:
    """`tensor` is one of the operation's. See Note [Seeing a stall] in stalls/progress.py."""
    number = _announce(operation, label, group)
    if tensor.is_cpu and blocks_host(group):
        return Blocking(work, label, number, operation, group, is_ordinary=operation != "reduce-scatter")
    if (progress := progress_of.get(id(group))) is not None and progress.tracks_launches:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            progress.launched.clear()  # nothing may be queried now, and a capture starts with an idle device
        else:
            progress.launched[progress.position, torch_private.backward_id() != -1, operation, label] = work
    return Pending(work, label, number)


def _between_two(
    start: Callable[..., Work], operation: str, tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str
) -> Blocking:
    data = tensor.view(torch.uint8)  # gloo refuses some dtypes, but never bytes
    try:
        work = start([data], peer, tag)
    except RuntimeError as error:  # unlike a collective, this raises at once on a closed connection
        if not is_from_backend(error):
            raise
        raise_explained(error, operation, label, group)
    _between_two_ranks[group] = _between_two_ranks.get(group, 0) + 1
    return Blocking(work, label, _announce(operation, label, group), operation, group, is_ordinary=False)


def _with_objects(
    exchange: Callable[[], object], operation: str, group: ProcessGroup, device: torch.device | None, label: str
) -> None:
    def on_device() -> None:  # perhaps in another thread, which has a current GPU of its own
        with selected(device):
            exchange()

    _announce(operation, label, group)
    call_blocking(on_device, operation, label, group)


def _announce(operation: str, label: str, group: ProcessGroup) -> int:
    number = next(_numbers)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("#%d: %s over %d ranks, for %s", number, operation, group.size(), label)
    return number
