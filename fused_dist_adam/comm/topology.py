"""The data-parallel ranks as a grid of shards and replicas, and the small collectives over all of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from . import collectives
from .notes import notes_on

_T = TypeVar("_T")
_COMPARING = "comparing the ranks' settings"
_ERRORS = "sharing errors"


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
            self.gather_objects((_builtin_kind(error), str(error), self._global_rank()), _ERRORS)
            raise
        failures: Sequence[tuple[type[Exception], str, int] | None] = self.gather_objects(None, _ERRORS)
        for failure in failures:
            if failure is not None:
                kind, message, rank = failure
                raise kind(f"on rank {rank}: {message}")

    def _global_rank(self) -> int:
        return dist.get_rank() if self.is_distributed else 0


@contextmanager
def raising_together(groups: Sequence[ProcessGroup], device: torch.device | None) -> Iterator[None]:
    """As `Topology.raising_together`, for the ranks that a collective over each of `groups` in turn reaches."""
    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(Topology(group, None, group, device).raising_together())
        yield


def _builtin_kind(error: Exception) -> type[Exception]:
    return next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
