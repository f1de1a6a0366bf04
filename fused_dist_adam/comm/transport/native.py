"""The backend's own collectives. This is the path that NCCL takes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import torch_private
from .. import collectives
from ..sequencer import Wait, done, in_turn, sequencer_for
from .base import Then, Transport
from .packing import Contents, Grads, fill

COALESCING_BACKENDS = {"nccl", "gloo"}


class NativeTransport(Transport):
    name = "native"
    spreads_launches = True

    def __init__(self, group: ProcessGroup, device: torch.device, has_replicas: bool, is_one_host: bool) -> None:
        super().__init__(device)
        backend = torch_private.backend_for(group, device)
        self._group = group
        self._coalesces = backend in COALESCING_BACKENDS
        # An all-to-all sends a message to each peer, which suits the links within a node, but not a network.
        self.sums_at_owner = is_one_host
        self.sequencer = sequencer_for(device, backend) if has_replicas else None

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        if wire == shard.dtype:
            room, start = 0, self._scatter
        elif wire.itemsize < shard.itemsize and self.sums_at_owner:
            room, start = contents.numel, self._send_to_owners
        else:
            room, start = shard.numel(), self._scatter_and_convert
        buffer = self.pool.take((contents.numel + room) * wire.itemsize)
        regions, outgoing, incoming = buffer.for_message(contents, wire, room)
        fill(regions, grads)
        if self.sequencer is None:
            finish, last = start(outgoing, incoming, shard, contents.label), then
        else:
            finish = self.sequencer.run(lambda: in_turn(start(outgoing, incoming, shard, contents.label), then)())
            last = done

        def wait() -> None:
            finish()
            self.pool.give_back(buffer)
            last()

        return wait

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        return collectives.all_gather(whole, own, self._group, label).wait  # NCCL does this in place

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        if self._coalesces and len(wholes) > 1:
            return [collectives.all_gather_many(wholes, owns, self._group, label).wait]
        return super().gather_many(wholes, owns, label)

    def _scatter(self, outgoing: Tensor, incoming: Tensor, shard: Tensor, label: str) -> Wait:
        return collectives.reduce_scatter(shard, outgoing, self._group, label).wait

    def _scatter_and_convert(self, outgoing: Tensor, incoming: Tensor, shard: Tensor, label: str) -> Wait:
        """The backend sums in the wire's dtype."""
        pending = collectives.reduce_scatter(incoming, outgoing, self._group, label)

        def finish() -> None:
            pending.wait()
            shard.copy_(incoming)

        return finish

    def _send_to_owners(self, outgoing: Tensor, incoming: Tensor, shard: Tensor, label: str) -> Wait:
        """This rank sums its shard in the shard's dtype, in the gloo transport's order, and so to the same bits."""
        pending = collectives.all_to_all(incoming, outgoing, self._group, label)

        def finish() -> None:
            pending.wait()
            rank, parts = self._group.rank(), incoming.split(shard.numel())
            shard.copy_(parts[rank])
            for part in parts[rank + 1 :] + parts[:rank]:
                shard.add_(part)

        return finish
