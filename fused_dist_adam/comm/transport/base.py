"""What a transport does within one shard group."""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from .packing import Contents, Grads
from .pool import Pool

Wait = Callable[[], None]  # completes an operation; called exactly once


class Transport(abc.ABC):
    """All ranks start the same operations in one order. Reductions are waited for in that order, gathers in any."""

    name: str
    reads_late = False  # whether a reduction reads its gradients in its wait too
    is_background = True  # whether data moves while this thread does other work

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = Pool(device)

    def new_weights(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate a bucket of weights, whose messages are later passed to `gather`."""
        return torch.zeros(numel, dtype=dtype, device=self.device)

    @abc.abstractmethod
    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor) -> Wait:
        """Start summing a message of gradients over the group, into this rank's `shard`. They travel as `wire`."""

    @abc.abstractmethod
    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        """Start filling the other ranks' shards of `whole` from theirs. `own` is a view of this rank's."""

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        """As `gather`, for messages of one dtype that are not needed before they have all arrived."""
        return [self.gather(whole, own, label) for whole, own in zip(wholes, owns, strict=True)]

    def buffer_bytes(self) -> int:
        return self.pool.nbytes


def done() -> None:
    """The `Wait` of an operation that needs none."""
