"""Shards sent straight to their owners and summed there. Gloo's own reduce-scatter is slower than its all-reduce."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import collectives
from ..pending import wait_for_all
from ..waits import Wait, done, followed_by
from .base import Contents, Grads, Pool, Then, Transport

_FIRST_TAG = 0x0ADA0000  # far from the small tags that scripts use
_tags: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


def new_tag(group: ProcessGroup) -> int:
    """A tag for messages that must not pair up with another optimizer's. All members call this in one order."""
    return next(_tags.setdefault(group, itertools.count(_FIRST_TAG)))


class DirectTransport(Transport):
    name = "gloo"
    sums_at_owner = True

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self._group = group
        self._peers = [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
        self._reduce_tag, self._gather_tag = new_tag(group), new_tag(group)
        self._host = self.pool if device.type == "cpu" else Pool(torch.device("cpu"))  # gloo sends host memory only

    def reduce(self, contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor, then: Then = done) -> Wait:
        return followed_by(self._reduce_with(self._peers, contents, grads, wire, shard), then)

    def gather(self, whole: Tensor, own: Tensor, label: str) -> Wait:
        return self._gather_with(self._peers, whole, label)

    def _reduce_with(
        self, peers: Sequence[int], contents: Contents, grads: Grads, wire: torch.dtype, shard: Tensor
    ) -> Wait:
        numel, group, tag, label = shard.numel(), self._group, self._reduce_tag, contents.label
        if not peers:
            contents.pack(grads, group.rank() * numel, shard)
            return done
        buffers = [self._host.take(len(peers) * numel * wire.itemsize) for _ in range(2)]
        inbox, outbox = (buffer.flat(len(peers) * numel, wire).split(numel) for buffer in buffers)
        pending = [collectives.receive(part, peer, tag, group, label) for part, peer in zip(inbox, peers, strict=True)]
        for part, peer in zip(outbox, peers, strict=True):
            contents.pack(grads, peer * numel, part)
            pending.append(collectives.send(part, peer, tag, group, label))
        contents.pack(grads, group.rank() * numel, shard)

        def add_up() -> None:
            for part in inbox:
                shard.add_(part.to(shard.device))
            for buffer in buffers:
                self._host.give_back(buffer)

        return followed_by(wait_for_all(pending), add_up)

    def _gather_with(self, peers: Sequence[int], whole: Tensor, label: str) -> Wait:
        group, tag, host = self._group, self._gather_tag, whole.cpu()
        shards = host.view(group.size(), -1)
        pending = [collectives.receive(shards[peer], peer, tag, group, label) for peer in peers]
        pending += [collectives.send(shards[group.rank()], peer, tag, group, label) for peer in peers]
        arrived = wait_for_all(pending)
        return arrived if host is whole else followed_by(arrived, lambda: whole.copy_(host))
