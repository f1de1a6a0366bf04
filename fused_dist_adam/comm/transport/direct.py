"""Shards sent straight to their owners and summed there. Gloo's own reduce-scatter is slower than its all-reduce."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from .base import Piece, Pool, Transport, Wait, pack

_FIRST_TAG = 0x0ADA0000  # far from the small tags that scripts use
_tags: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


def new_tag(group: ProcessGroup) -> int:
    """A tag for messages that must not pair up with another optimizer's. All members call this in one order."""
    return next(_tags.setdefault(group, itertools.count(_FIRST_TAG)))


class DirectTransport(Transport):
    name = "gloo"

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self._group = group
        self._peers = [(group.rank() + distance) % group.size() for distance in range(1, group.size())]
        self._reduce_tag, self._gather_tag = new_tag(group), new_tag(group)
        self._host = self.pool if device.type == "cpu" else Pool(torch.device("cpu"))  # gloo sends host memory only

    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        return self._reduce_with(self._peers, pieces, wire, shard)

    def gather(self, bucket: Tensor) -> Wait:
        return self._gather_with(self._peers, bucket)

    def _reduce_with(self, peers: Sequence[int], pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        numel = shard.numel()
        inbox = [self._host.take(numel, wire) for _ in peers]
        outbox = [self._host.take(numel, wire) for _ in peers]
        works = [self._receive(part, peer, self._reduce_tag) for part, peer in zip(inbox, peers, strict=True)]
        for part, peer in zip(outbox, peers, strict=True):
            pack(pieces, peer * numel, part)
            works.append(self._send(part, peer, self._reduce_tag))
        pack(pieces, self._group.rank() * numel, shard)

        def wait() -> None:
            for work in works:
                work.wait()
            for part in inbox:
                shard.add_(part.to(shard.device))
            for part in inbox + outbox:
                self._host.give_back(part)

        return wait

    def _gather_with(self, peers: Sequence[int], bucket: Tensor) -> Wait:
        host = bucket.cpu()
        shards = host.view(self._group.size(), -1)
        works = [self._receive(shards[peer], peer, self._gather_tag) for peer in peers]
        works += [self._send(shards[self._group.rank()], peer, self._gather_tag) for peer in peers]

        def wait() -> None:
            for work in works:
                work.wait()
            if host is not bucket:
                bucket.copy_(host)

        return wait

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._group.send([tensor.view(torch.uint8)], peer, tag)  # gloo refuses some dtypes, but never bytes

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._group.recv([tensor.view(torch.uint8)], peer, tag)
