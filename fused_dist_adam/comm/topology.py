"""The data-parallel ranks as a grid of shards and replicas, and the small collectives over all of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform import torch_private
from . import collectives
from .notes import notes_on

_T = TypeVar("_T")
_COMPARING = "comparing the ranks' settings"
_ERRORS = "sharing errors"
_WARMING_UP = "warming up"


@dataclass(frozen=True)
class Topology:
    """`None` stands for a group of one. The default is a process on its own."""

    shard_group: ProcessGroup | None = None
    replica_group: ProcessGroup | None = None
    whole_group: ProcessGroup | None = None  # without it, a collective over all ranks takes two steps
    device: torch.device | None = None  # NCCL sends objects through the current GPU, which must be this rank's own

    @property
    def groups(self) -> list[ProcessGroup]:
        """A collective that runs over each of these in turn reaches all ranks."""
        if self.whole_group is not None:
            return [self.whole_group]
        return [group for group in (self.shard_group, self.replica_group) if group is not None]

    @property
    def all_groups(self) -> list[ProcessGroup]:
        return [group for group in (self.whole_group, self.shard_group, self.replica_group) if group is not None]

    @property
    def is_distributed(self) -> bool:
        return bool(self.groups)

    @property
    def shards(self) -> int:
        return 1 if self.shard_group is None else self.shard_group.size()

    @property
    def shard_rank(self) -> int:
        return 0 if self.shard_group is None else self.shard_group.rank()

    @property
    def replicas(self) -> int:
        return 1 if self.replica_group is None else self.replica_group.size()

    @property
    def replica_rank(self) -> int:
        return 0 if self.replica_group is None else self.replica_group.rank()

    @property
    def size(self) -> int:
        return self.shards * self.replicas

    @property
    def rank(self) -> int:
        if self.whole_group is not None:
            return self.whole_group.rank()
        return self.replica_rank * self.shards + self.shard_rank

    def global_ranks(self) -> list[int]:
        """In rising order. It is collective if there is no group of them all."""
        if len(self.groups) == 1:
            return sorted(dist.get_process_group_ranks(self.groups[0]))
        return sorted(self.gather_objects(dist.get_rank() if dist.is_initialized() else 0))

    def count_step(self) -> None:
        """For the report on a stall, which says how far each rank has come."""
        if (groups := self.groups) and (progress := notes_on(groups[0]).progress):
            progress.count_step()

    def count_backward(self) -> None:
        if (groups := self.groups) and (progress := notes_on(groups[0]).progress):
            progress.count_backward()

    def all_reduce(self, tensor: Tensor, op: Any, label: str) -> None:
        for group in self.groups:
            collectives.all_reduce(tensor, op, group, label).wait()

    def broadcast(self, tensor: Tensor, label: str) -> None:
        """Give every rank the first rank's `tensor`."""
        for group in self.groups:
            collectives.broadcast(tensor, group, label).wait()

    def gather_objects(self, value: _T, label: str = _COMPARING) -> list[_T]:
        """Return every rank's `value`, in the order of `rank`. It blocks the host."""
        values = [value]
        for group in self.groups:
            values = [item for part in collectives.gather_objects(values, group, self.device, label) for item in part]
        return values

    def broadcast_object(self, value: _T, label: str = _COMPARING) -> _T:
        """Return the first rank's `value`. It blocks the host."""
        for group in self.groups:
            value = collectives.broadcast_object(value, group, self.device, label)
        return value

    @contextmanager
    def raising_together(self) -> Iterator[None]:
        """If the body raises on any rank, raise on all. The body must not communicate."""
        try:
            yield
        except Exception as error:
            kind = next((each for each in (ValueError, TypeError) if isinstance(error, each)), RuntimeError)
            self.gather_objects((kind, str(error), dist.get_rank() if self.is_distributed else 0), _ERRORS)
            raise
        failures: Sequence[tuple[type[Exception], str, int] | None] = self.gather_objects(None, _ERRORS)
        for their_kind, message, rank in filter(None, failures):
            raise their_kind(f"on rank {rank}: {message}")


@contextmanager
def raising_together(groups: Sequence[ProcessGroup], device: torch.device | None) -> Iterator[None]:
    """As `Topology.raising_together`, for the ranks that a collective over each of `groups` in turn reaches."""
    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(Topology(group, None, group, device).raising_together())
        yield


def warm_up(
    topology: Topology, shards: Iterable[tuple[int, torch.dtype]], scatters: bool, sends_to_owners: bool
) -> None:
    """Use each process group before training, as training will. It is collective.

    NCCL chooses an algorithm for each collective by its size, and connects that algorithm and allocates its buffers at
    the first use. Left to itself that would happen inside backward, where memory is at its peak.

    `shards` has the length of each message's shard, with each dtype in which it travels.
    """
    device = topology.device
    assert device is not None
    if all(torch_private.backend_for(group, device) == "gloo" for group in topology.groups):
        return  # gloo connects when a group is made
    # Of sizes within a factor of two, the largest stands for all. The longest goes first, so that its memory is reused.
    ascending = sorted(shards, key=lambda shard: shard[0])
    for numel, dtype in reversed({(n.bit_length(), dtype): (n, dtype) for n, dtype in ascending}.values()):
        whole = torch.zeros(topology.shards * numel, dtype=dtype, device=device)
        shard = whole.view(topology.shards, numel)[topology.shard_rank]
        if (group := topology.shard_group) is not None:
            collectives.all_gather(whole, shard, group, _WARMING_UP).wait()
            if scatters:
                collectives.reduce_scatter(torch.empty_like(shard), whole, group, _WARMING_UP).wait()
            if scatters and sends_to_owners:
                collectives.all_to_all(torch.empty_like(whole), whole, group, _WARMING_UP).wait()
        if topology.replica_group is not None:
            collectives.all_reduce(shard, dist.ReduceOp.SUM, topology.replica_group, _WARMING_UP).wait()
        topology.all_reduce(whole, dist.ReduceOp.SUM, _WARMING_UP)
        del whole, shard
    topology.all_reduce(torch.zeros(1, dtype=torch.float32, device=device), dist.ReduceOp.MAX, _WARMING_UP)
