"""The one door: everything that this package sends to another rank through torch.distributed starts here.

Each call has a label that says what it is for. The logger `fused_dist_adam.collectives` lists the calls at DEBUG, which
shows where the order of two ranks parts.

The process group's own methods are called, since the checks in `torch.distributed`'s functions cost the host about as
much as the launch.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .._platform import torch_private
from .._platform.cuda import selected
from ..errors import logger
from .notes import Notes, notes_on
from .pending import Blocking, Enqueued, Message, call_blocking, is_from_backend, raise_explained
from .pending import Pending as Pending

_T = TypeVar("_T")
_log = logger.getChild("collectives")
_numbers = itertools.count(1)
_options = functools.cache(torch_private.async_options)


def all_reduce(tensor: Tensor, op: Any, group: ProcessGroup, label: str) -> Pending:
    notes = notes_on(group)
    work = group.allreduce([tensor], _options("Allreduce", reduceOp=op))
    return _launched(work, tensor, "all-reduce", label, group, notes)


def reduce_scatter(shard: Tensor, whole: Tensor, group: ProcessGroup, label: str) -> Pending:
    notes = notes_on(group)
    work = getattr(group, torch_private.REDUCE_SCATTER)(shard, whole, _options("ReduceScatter"))
    return _launched(work, shard, "reduce-scatter", label, group, notes)


def all_to_all(
    incoming: Tensor,
    outgoing: Tensor,
    group: ProcessGroup,
    label: str,
    receives: Sequence[int] = (),
    sends: Sequence[int] = (),
) -> Pending:
    """In equal parts, unless the last two give the elements from and to each rank."""
    notes = notes_on(group)
    work = getattr(group, torch_private.ALL_TO_ALL)(incoming, outgoing, receives, sends, _options("AllToAll"))
    return _launched(work, incoming, "all-to-all", label, group, notes)


def all_gather(whole: Tensor, shard: Tensor, group: ProcessGroup, label: str) -> Pending:
    notes = notes_on(group)
    work = getattr(group, torch_private.ALL_GATHER)(whole, shard, _options("Allgather"))
    return _launched(work, whole, "all-gather", label, group, notes)


def all_gather_many(wholes: list[Tensor], shards: list[Tensor], group: ProcessGroup, label: str) -> Pending:
    """Several all-gathers of one dtype in one launch. Not every backend has it."""
    notes = notes_on(group)
    work = getattr(group, torch_private.ALL_GATHER_MANY)(wholes, shards, _options("Allgather"))
    return _launched(work, wholes[0], "all-gather", label, group, notes)


def broadcast(tensor: Tensor, group: ProcessGroup, label: str) -> Pending:
    """From the group's first rank."""
    notes = notes_on(group)
    work = group.broadcast([tensor], _options("Broadcast", rootRank=0))
    return _launched(work, tensor, "broadcast", label, group, notes)


def send(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Message:
    """On gloo only, as is `receive`."""
    return _between_two(group.send, "send", tensor, peer, tag, group, label)


def receive(tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str) -> Message:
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
    return torch_private.collectives_launched(group) - notes_on(group).messages


def _launched(work: Any, tensor: Tensor, operation: str, label: str, group: ProcessGroup, notes: Notes) -> Pending:
    """`tensor` is one of the operation's. See Note [Seeing a stall] in guards/stalls.py."""
    if _log.isEnabledFor(logging.DEBUG):
        _announce(operation, label, group)
    if notes.blocks_host and tensor.is_cpu:
        return Blocking(work, operation, label, group)
    notes.launches += 1
    notes.operation = operation
    if (progress := notes.progress) is not None:
        progress.latest = progress.position, torch_private.backward_id() != -1, operation, label
    return Enqueued(work)


def _between_two(
    start: Callable[..., Work], operation: str, tensor: Tensor, peer: int, tag: int, group: ProcessGroup, label: str
) -> Message:
    notes, data = notes_on(group), tensor.view(torch.uint8)  # gloo refuses some dtypes, but never bytes
    try:
        work = start([data], peer, tag)
    except RuntimeError as error:  # unlike a collective, this raises at once on a closed connection
        if not is_from_backend(error):
            raise
        raise_explained(error, operation, label, group)
    notes.messages += 1
    _announce(operation, label, group)
    return Message(work, operation, label, group)


def _with_objects(
    exchange: Callable[[], object], operation: str, group: ProcessGroup, device: torch.device | None, label: str
) -> None:
    def on_device() -> None:  # perhaps in another thread, which has a current GPU of its own
        with selected(device):
            exchange()

    _announce(operation, label, group)
    call_blocking(on_device, operation, label, group)


def _announce(operation: str, label: str, group: ProcessGroup) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("#%d: %s over %d ranks, for %s", next(_numbers), operation, group.size(), label)
