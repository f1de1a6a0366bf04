"""The backend's own collectives. This is the path that NCCL takes."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import torch_private
from .. import collectives
from ..sequencer import sequencer_for
from ..waits import Wait, done, followed_by
from .base import Buffer, Contents, Grads, Then, Transport, fill

# Gloo has a coalesced all-gather too, but it can corrupt the heap: in torch 2.11 to 2.13 at least, its threads assign
# the name of each finished operation to one string without a lock, and this name is long enough to be allocated.
COALESCING_BACKENDS = {"nccl"}


class NativeTransport(Transport):
    name = "native"
    sends_in_place = spreads_launches = True

    def __init__(self, group: ProcessGroup, device: torch.device, has_replicas: bool, is_one_host: bool) -> None:
        super().__init__(device)
        backend = torch_private.backend_for(group, device)
        self._group = group
        self._coalesces = backend in COALESCING_BACKENDS
        # An all-to-all sends a message to each peer, which suits the links within a node, but not a network.
        self.sums_at_owner = is_one_host
        self.sequencer = sequencer_for(device, backend) if has_replicas else None

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        room = self._room(contents.numel, wire, shard)
        buffer = self.pool.take((contents.numel + room) * wire.itemsize)
        regions, outgoing, incoming = buffer.for_message(contents, wire, room)
        fill(regions, grads)
        return self._send(outgoing, incoming, shard, contents.label, buffer, then)

    def reduce_in_place(self, message: Tensor, shard: Tensor, label: str, then: Then) -> Wait:
        if not (room := self._room(message.numel(), message.dtype, shard)):
            return self._send(message, shard, shard, label, None, then)
        buffer = self.pool.take(room * message.itemsize)
        return self._send(message, buffer.flat(room, message.dtype), shard, label, buffer, then)

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        return collectives.all_gather(whole, own, self._group, label).wait  # NCCL does this in place

    def gather_many(self, wholes: list[Tensor], owns: list[Tensor], label: str) -> list[Wait]:
        if self._coalesces and len(wholes) > 1:
            return [collectives.all_gather_many(wholes, owns, self._group, label).wait]
        return super().gather_many(wholes, owns, label)

    def _room(self, numel: int, wire: torch.dtype, shard: Tensor) -> int:
        """How many elements arrive that cannot go straight into the shard."""
        if wire == shard.dtype:
            return 0
        return numel if wire.itemsize < shard.itemsize and self.sums_at_owner else shard.numel()

    def _send(
        self, outgoing: Tensor, incoming: Tensor, shard: Tensor, label: str, buffer: Buffer | None, then: Then
    ) -> Wait:
        if self.sequencer is None:
            finish, last = self._start(outgoing, incoming, shard, label), then
        else:
            finish = self.sequencer.run(lambda: followed_by(self._start(outgoing, incoming, shard, label), then)())
            last = done
        if buffer is not None:
            return followed_by(finish, functools.partial(self.pool.give_back, buffer), last)
        return finish if last is done else followed_by(finish, last)

    def _start(self, outgoing: Tensor, incoming: Tensor, shard: Tensor, label: str) -> Wait:
        group = self._group
        if outgoing.dtype == shard.dtype:
            return collectives.reduce_scatter(shard, outgoing, group, label).wait
        if outgoing.itemsize < shard.itemsize and self.sums_at_owner:
            # This rank adds up its shard in the shard's dtype, in the gloo transport's order, and so to the same bits.
            add_up = self.prepare_sum(incoming.view(group.size(), -1), group.rank(), shard)
            return followed_by(collectives.all_to_all(incoming, outgoing, group, label).wait, add_up)
        summing = collectives.reduce_scatter(incoming, outgoing, group, label)  # in the wire's dtype
        return followed_by(summing.wait, functools.partial(shard.copy_, incoming))
