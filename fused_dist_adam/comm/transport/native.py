"""The backend's own reduce-scatter and all-gather. This is the path that NCCL takes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import torch_private
from .. import collectives
from .base import Transport, Wait
from .packing import Contents, Grads, fill

COALESCING_BACKENDS = {"nccl", "gloo"}


class NativeTransport(Transport):
    name = "native"

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self._group = group
        self._coalesces = torch_private.backend_for(group, device) in COALESCING_BACKENDS

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor) -> Wait:
        pool = self.pool
        outgoing = pool.take(contents.numel * wire.itemsize)
        fill(outgoing.regions(contents, wire), grads)
        incoming = None if shard.dtype == wire else pool.take(shard.numel() * wire.itemsize)
        total = shard if incoming is None else incoming.flat(shard.numel(), wire)
        pending = collectives.reduce_scatter(total, outgoing.flat(contents.numel, wire), self._group, contents.label)

        def wait() -> None:
            pending.wait()
            pool.give_back(outgoing)
            if incoming is not None:
                shard.copy_(total)
                pool.give_back(incoming)

        return wait

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        return collectives.all_gather(whole, own, self._group, label).wait  # NCCL does this in place

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        if self._coalesces and len(wholes) > 1:
            return [collectives.all_gather_many(wholes, owns, self._group, label).wait]
        return super().gather_many(wholes, owns, label)
