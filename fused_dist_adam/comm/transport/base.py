"""What a transport does within one shard group."""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.torch_backend import TorchBackend
from ..sequencer import Sequencer, Wait, done
from .packing import Contents, Grads
from .pool import Pool

Then = Callable[[], None]


class Transport(abc.ABC):
    """All ranks start the same operations in one order. Reductions are waited for in that order, gathers in any."""

    name: str
    reads_late = False  # whether a reduction reads its gradients in its wait too
    is_background = True  # whether data moves while this thread does other work
    sums_at_owner = False  # whether 16-bit gradients can travel as they are, and still be summed in the shard's dtype
    sends_in_place = False  # whether a gradient that fills a message can be sent from where it lies
    spreads_launches = False  # see Note [Backlog] in plan/schedule.py
    sequencer: Sequencer | None = None  # if the backend needs Note [One order across groups]

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = Pool(device)
        self.prepare_sum = TorchBackend().prepare_sum  # the owner may put that of its kernels here

    def new_weights(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Allocate a bucket of weights, whose messages are later passed to `gather`."""
        return torch.zeros(numel, dtype=dtype, device=self.device)

    @abc.abstractmethod
    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        """Start summing a message of gradients over the group, into this rank's `shard`. They travel as `wire`.

        `then` is called once the sum is there, at the latest by the wait. It may launch on another group.
        """

    def reduce_in_place(self, message: Tensor, shard: Tensor, label: str, then: Then) -> Wait:
        """As `reduce`, if `sends_in_place`. The caller leaves the flat `message` alone until the wait has returned."""
        raise NotImplementedError

    @abc.abstractmethod
    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        """Start filling the other ranks' shards of `whole` from theirs. `own` is a view of this rank's."""

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        """As `gather`, for messages of one dtype that are not needed before they have all arrived."""
        return [self.gather(whole, own, label) for whole, own in zip(wholes, owns, strict=True)]

    def buffer_bytes(self) -> int:
        return self.pool.nbytes
